from orchestrator.adapters.engines.atom.engine import Atom

__all__ = ["Atom"]
