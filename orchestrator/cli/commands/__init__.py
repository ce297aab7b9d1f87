"""The commands of `orch`, with one module for each section of `orch --help`.

To add a command, write a function in its section's module, and list the function in `cli/main.py`.
Its docstring is its help text. Every command's module is imported whenever orch starts, so a
command imports its view, and anything else that is slow, inside its own body.
"""
