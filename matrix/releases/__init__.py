"""The ordered values of an axis, and the dated lock of each environment."""
