"""The command line, and reading data files."""
