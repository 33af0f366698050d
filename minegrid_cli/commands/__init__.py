"""The subcommands of `minegrid`: argument parsing and terminal output."""
