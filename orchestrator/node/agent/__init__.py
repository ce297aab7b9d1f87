"""The program that runs on every node: Python 3.8, and only its standard library.

A process is known to it by "DEPLOYMENT/NAME", which is also the path of that process's folder.
"""

REPLY_PREFIX = "orch-agent:"  # login scripts may print to the same stream
