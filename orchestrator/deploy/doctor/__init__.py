"""Looks at every node before a launch: a second here saves half an hour of loading."""
