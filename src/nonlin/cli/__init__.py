"""The `nonlin` command. Its commands parse arguments and print; the work is done elsewhere."""
