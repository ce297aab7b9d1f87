"""How a long operation reports its progress, runs threads, and is cancelled."""
