"""The `covey` command line: its entry point, its subcommands, and the parser that maps flags to settings."""
