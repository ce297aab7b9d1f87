from orchestrator.adapters.engines.trtllm.engine import TrtLlm

__all__ = ["TrtLlm"]
