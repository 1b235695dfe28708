"""Unattended runs: each night is compared with the completed nights before it."""
