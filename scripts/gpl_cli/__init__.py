"""The `gpl` command. It parses options, calls the Python function of the same name, and prints the result."""
