"""`matrix show`, `shell`, `export` and `repro`: a stored finding or cell, for people to use."""
