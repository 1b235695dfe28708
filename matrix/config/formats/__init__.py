"""Readers of environment files: locks, requirement files and package lists."""
