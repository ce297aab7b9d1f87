"""The program that runs on every node."""
