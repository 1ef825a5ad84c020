"""The commands, one per module.

A module's docstring is the command's help text. Its `run` function returns the exit status, and its optional
`add_arguments` function declares the options.
"""
