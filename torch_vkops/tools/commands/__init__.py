"""One module a command. Its docstring is its help, `run` returns its exit status, and it may `add_arguments`."""
