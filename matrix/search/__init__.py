"""Pure: observations in; the next probes and the boundaries out."""
