"""These rules apply only to SGLang. A source that is a path lies under its python/sglang/srt."""

from orchestrator.adapters.engines.sglang.rules import deepep, layout, limits, mori, spelling
from orchestrator.spec.plan.rules import rules_in

RULES = rules_in(spelling, deepep, layout, limits, mori)
