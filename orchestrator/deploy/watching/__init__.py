"""Asks the nodes and servers about running processes: their state, health, logs and failures."""
