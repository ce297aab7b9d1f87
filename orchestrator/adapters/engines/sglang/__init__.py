from orchestrator.adapters.engines.sglang.engine import SGLang

__all__ = ["SGLang"]
