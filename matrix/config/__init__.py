"""Job files, flags and environment files in; one validated `Job` out."""
