"""Progress events, cancellation and background threads for operations that take a long time."""
