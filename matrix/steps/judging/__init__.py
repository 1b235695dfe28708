"""The tasks that judge a stage's outputs. They run in environments of their own, as steps do."""
