"""The types that are stored in a run folder."""
