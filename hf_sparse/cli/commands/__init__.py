"""A file for each subcommand, which turns its arguments into a call and prints the result."""
