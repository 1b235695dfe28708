"""`matrix workaround`: the smallest set of switches with which a failing cell passes."""
