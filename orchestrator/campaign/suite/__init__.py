"""Suites: the order and the lanes in which their entries run, and the strategy that runs them."""
