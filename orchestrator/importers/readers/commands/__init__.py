"""Reads launch commands: shell scripts, commands pasted from a page, or an engine's config file.

`reader.py` is the entry. `pasted.py` and `shell/` turn the text into commands, and `programs.py`
finds the servers, routers and benchmarks among them. `servers.py` describes one server's command
as workers, and `deployments.py` sorts the servers into the roles of one or more launches.
"""

from orchestrator.importers.readers.commands.reader import read_commands

__all__ = ["read_commands"]
