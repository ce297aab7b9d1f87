"""Samples the metrics, GPUs and NICs of a running deployment, and captures profiler traces."""
