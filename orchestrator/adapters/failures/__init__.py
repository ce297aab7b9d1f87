"""Reads a log for its first real error, and for the cause where that is known. It does no I/O.

What is known of each library's messages is data, in `stacks/`. An engine's is in its own folder.
"""

from orchestrator.adapters.failures.failure import Failure, read_failure

__all__ = ["Failure", "read_failure"]
