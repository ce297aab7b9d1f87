"""ATOM and its router, atomesh."""

from orchestrator.engines.atom.engine import Atom

__all__ = ["Atom"]
