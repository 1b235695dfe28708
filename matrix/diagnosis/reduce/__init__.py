"""`matrix reduce`: cut a failing model down to the few nodes that still show the failure."""
