"""The types that are stored in a run's folder.

Their field names are JSON keys, so a field must never be renamed. A new field needs a default,
because the files of earlier releases do not have it.
"""
