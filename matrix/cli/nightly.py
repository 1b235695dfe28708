"""The commands for unattended runs."""

import typer

commands = typer.Typer()
