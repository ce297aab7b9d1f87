"""What the series of a point show: its load, its bottleneck, its energy, and what else is odd."""
