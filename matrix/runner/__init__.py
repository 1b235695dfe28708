"""Cells in, results out: locks, keys and attempts, with nothing done twice."""
