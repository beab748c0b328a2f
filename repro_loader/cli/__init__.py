"""The `repro-loader` command."""

from repro_loader.cli.commands import main

__all__ = ["main"]
