"""Works out which commands a shell script would start, from its text alone. Nothing is ever run.

`script.py` is the entry, and walks the syntax tree that tree-sitter's bash grammar gives. A value
that only running the script would give is called an unknown. `variables.py` explains how an unknown
travels through words and variables, so that it can be reported at the line that caused it.
"""
