"""The command that writes a run as a file."""

import typer

commands = typer.Typer()
