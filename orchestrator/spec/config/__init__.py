"""Topology and cluster files: YAML with source positions, overlays and the schema."""
