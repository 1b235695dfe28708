"""`matrix explain`: the operator, the function or the node at which two sides part."""
