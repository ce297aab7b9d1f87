"""A stand-in for an engine process. It keeps the bad habits, and predicts no performance."""
