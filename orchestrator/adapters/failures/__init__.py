"""Reads a process's log for its first real error, and for the cause where that is known.

Start at `failure.read_failure`. It splits the log into lines (`log.py`), finds the errors among
them (`errors.py`), and matches those against known messages (`causes.py`).

The known messages are data. To add one, put it in the engine's `signatures.yaml` or, if any engine
may print it, in `libraries/`. `signatures.py` has the format.
"""

from orchestrator.adapters.failures.failure import Failure, read_failure

__all__ = ["Failure", "read_failure"]
