"""The time of each kernel in a profiler's trace, and the change between two traces."""
