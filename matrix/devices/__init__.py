"""Accelerators: which ones a machine has, what a stage asks for, and how it is given them."""
