"""Interpreters, environments, files and artefacts on one node's disk. All of it can be rebuilt."""
