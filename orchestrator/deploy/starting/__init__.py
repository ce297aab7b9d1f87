"""Chooses free hosts, checks them, and starts the processes on them in order."""
