"""Sweeps and evaluates a server that is up, and records what it was."""
