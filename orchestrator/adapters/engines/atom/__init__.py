"""ATOM, which is AMD's engine. Most of its flags are vLLM's."""
