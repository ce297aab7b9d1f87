"""The load generator, and the figures and verdict of a point."""
