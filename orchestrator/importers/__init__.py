"""Turns other tools' files into topologies. Nothing in those files is ever executed."""
