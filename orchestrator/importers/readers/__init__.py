"""One reader for each `orch import` command. Each turns its format into a `Description`.

`rocm.py` is the shortest example. A reader either carries a setting over or names it in the
description's report. It raises `inexpressible` for a setting without which the launch would differ.
"""
