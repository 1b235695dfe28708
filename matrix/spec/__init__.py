"""A job file and flags in, one validated `Job` out."""
