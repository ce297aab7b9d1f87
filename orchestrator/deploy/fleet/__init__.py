"""Talks to the agent on each host, and says what it is to run."""

from orchestrator.deploy.fleet.fleet import Fleet, connect
from orchestrator.deploy.fleet.node import Node

__all__ = ["Fleet", "Node", "connect"]
