"""The first screen of a report: the answer to the question that its reader came with.

`parts.py` defines an answer. Each other module words the answer for one kind of reader.
"""
