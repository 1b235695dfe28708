"""`matrix bundle`: gathers what a run and its search can need on a machine without a network."""
