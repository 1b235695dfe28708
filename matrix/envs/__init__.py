"""Package indexes, resolving, locks, interpreters and installs."""
