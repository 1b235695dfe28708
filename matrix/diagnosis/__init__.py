"""What follows a finding. Each part runs its probes through a `CellRunner`."""
