from orchestrator.adapters.engines.mocker.engine import Mocker

__all__ = ["Mocker"]
