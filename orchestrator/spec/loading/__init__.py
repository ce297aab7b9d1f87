"""Finds the files that a command names, and merges them with its options."""
