"""Cuts a failing model down to the few nodes that matter."""
