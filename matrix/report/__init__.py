"""What the user reads. Text from jobs and logs is never taken for markup."""
