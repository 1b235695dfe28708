"""Hands a finding or a cell on: as a report, a shell, its artefacts, or a folder to run."""
