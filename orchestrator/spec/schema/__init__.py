"""The keys that users may write in topology, suite and cluster files."""
