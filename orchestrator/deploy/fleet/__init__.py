"""Talks to orch's agent on each host, and works out the command that it runs for each process.

A `Fleet` holds one `Node` for each host, and a `Node` calls its agent through a `Link`.
"""

from orchestrator.deploy.fleet.node import Fleet, Node, connect

__all__ = ["Fleet", "Node", "connect"]
