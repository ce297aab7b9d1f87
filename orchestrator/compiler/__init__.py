"""Topology and cluster in, plan out. It contacts no host."""

from orchestrator.compiler.compile import compile_plan, planned_sweep

__all__ = ["compile_plan", "planned_sweep"]
