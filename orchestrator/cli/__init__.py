"""The command line: it parses, calls and prints. Heavy imports stay inside commands."""
