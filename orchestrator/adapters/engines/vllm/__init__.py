from orchestrator.adapters.engines.vllm.engine import Vllm

__all__ = ["Vllm"]
