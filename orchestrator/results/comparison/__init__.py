"""Compares two sets of runs, A and B, and decides whether B passes a regression gate."""
