"""Pure functions: observations in; the next probes and the transitions out."""
