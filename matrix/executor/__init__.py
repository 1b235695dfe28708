"""Runs attempts on nodes: placement, devices and transfers. The only importer of Ray."""
