"""The load generator: a process that sends requests and times each chunk of their answers."""
