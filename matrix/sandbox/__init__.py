"""Runs one command under limits, in a container or as a plain process."""
