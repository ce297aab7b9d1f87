"""Reads and writes YAML, and remembers the file and line of each value."""
