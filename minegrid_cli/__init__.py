"""The `minegrid` command and its windows. `watch` opens the same viewer from Python."""

lazy from minegrid_cli.windows.api import watch

__all__ = ["watch"]
