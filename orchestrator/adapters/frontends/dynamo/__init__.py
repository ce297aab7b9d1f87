from orchestrator.adapters.frontends.dynamo.frontend import Dynamo

__all__ = ["Dynamo"]
