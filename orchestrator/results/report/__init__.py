"""One HTML file that shows runs, and needs no network."""
