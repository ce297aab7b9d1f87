"""SGLang rewrites some flags, so this module compares its /server_info with the plan."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.adapters.catalog import read_int
from orchestrator.adapters.engines.base import Disagreement
from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.settings import AITER_MEMORY_SCALE
from orchestrator.spec.plan import Group, Value, show_value
from orchestrator.spec.secrets.recognition import is_secret

_LAYOUT = ("tp-size", "dp-size", "attn-dp-size", "disaggregation-mode")
# SGLang routinely rewrites these flags: a path becomes its download, and NEXTN becomes EAGLE.
_RESOLVED = ("model-path", "speculative-algorithm", "speculative-draft-model-path")


def compare_report(group: Group, report: Mapping[str, Any]) -> Iterator[Disagreement]:
    ranks = group.shape.dp
    for key, setting in group.active.items():
        said, planned = report.get(key.name.replace("-", "_")), setting.value
        is_comparable = isinstance(said, str | int | float) and key.name not in _RESOLVED
        if key.kind != "flag" or not is_comparable or is_secret(key.name, show_value(planned)):
            continue
        if (
            key == names.CHUNKED_PREFILL_SIZE
            and said == (read_int(group.text(key) or "") or 0) // ranks
        ):
            continue  # SGLang reports each rank's share of the chunk.
        is_aiter = report.get("attention_backend") == "aiter"
        if key == names.MEMORY_FRACTION and is_aiter and _is_scaled(planned, said):
            continue  # The rule memory-fraction-cut has said so.
        if not _is_same(planned, said):
            yield Disagreement(
                "error" if key.name in _LAYOUT else "warning",
                f"reports {key} {said}, and the plan has {show_value(planned)}",
                "The engine changed it, and its log may say why. Make the topology agree.",
            )
    states = report.get("internal_states") or [{}]
    each = min(state.get("effective_max_running_requests_per_dp") or 0 for state in states)
    wanted = read_int(group.text(names.MAX_RUNNING_REQUESTS) or "") or 0
    if 0 < each < wanted // ranks:
        yield Disagreement(
            "warning",
            f"runs at most {each * ranks} requests at a time, and the plan has {wanted}",
            "Its KV cache is too small, so the rest will queue. Raise mem-fraction-static.",
        )


def _is_same(planned: Value, said: Any) -> bool:
    if planned is True:
        return said is not False
    text = show_value(planned)
    with contextlib.suppress(ValueError):
        return float(read_int(text) or text) == float(said)
    # "auto" asks SGLang to choose, and JSON comes back in another spelling.
    return text.lower() in ("auto", str(said).lower()) or text.startswith(("{", "["))


def _is_scaled(planned: Value, said: Any) -> bool:
    with contextlib.suppress(ValueError):
        return math.isclose(float(show_value(planned)) * AITER_MEMORY_SCALE, float(said))
    return False
