"""The queue and placement. The only importer of Ray."""
