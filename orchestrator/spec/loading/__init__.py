"""Finds the files that a command names, and merges them with the command's options.

Start reading at `inputs`, which loads both a `cluster` and a `suite`. A suite is a list of
topologies, and `topology` builds each one from layers: the files that it extends, its own file,
and the `overrides` from the command line.
"""
