"""The tasks with which `matrix explain` finds the node at which two sides' numbers part.

They run in the environment of the stage that is explained, and need nothing there but NumPy.
"""
