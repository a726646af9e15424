"""The `lightning-kan` program."""

from lightning_kan.cli.main import main

__all__ = ["main"]
