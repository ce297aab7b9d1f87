"""A point's power and energy, by InferenceX's method and under its keys."""

import math
from collections.abc import Sequence

from orchestrator.results.bottleneck.summary import SourceSummary, Window
from orchestrator.results.schema.point import Point

LONGEST_GAP_SECONDS = 3
LEAST_MEMORY_GIB = 1  # A GPU that holds less serves no model.


def why_unmeasured(point: Point, gpus: Sequence[SourceSummary], window: Window) -> str | None:
    measured = [(gpu, power) for gpu in gpus if (power := gpu.columns.get("power_w"))]
    if len(measured) != point.gpu_count:
        return f"{len(measured)} of the {point.gpu_count} GPUs reported their power"
    for gpu, power in measured:
        name = "GPU {gpu} on {host}".format_map(gpu.names)
        if not math.isclose(power.covered, window.seconds, abs_tol=1e-3):
            return f"the samples of {name} do not reach both ends of the point"
        if power.longest_gap > LONGEST_GAP_SECONDS:
            return f"the samples of {name} have a gap of {power.longest_gap:.1f} s"
        if (memory := gpu.mean("memory_gib")) is not None and memory < LEAST_MEMORY_GIB:
            return f"{name} holds no model, so the engine runs on other GPUs than orch has read"
    return None


def energy_of(point: Point, gpus: Sequence[SourceSummary], window: Window) -> dict[str, float]:
    """The keys of a role are for its GPUs. All others divide the whole deployment's energy."""

    def joules(role: str | None = None) -> float:
        own = (gpu for gpu in gpus if role in (None, gpu.names["role"]))
        return sum(gpu.columns["power_w"].integral for gpu in own)

    whole, inputs, outputs = joules(), point.total_input_tokens or 0, point.total_output_tokens or 0
    quotients = {
        "total_gpu_energy_j": (whole, 1),
        "avg_total_gpu_power_w": (whole, window.seconds),
        "avg_power_w": (whole, window.seconds * len(gpus)),
        "joules_per_successful_query": (whole, point.completed),
        "joules_per_input_token": (whole, inputs),
        "joules_per_output_token": (whole, outputs),
        "joules_per_total_token": (whole, inputs + outputs),
    }
    for role, kind, tokens in (("prefill", "input", inputs), ("decode", "output", outputs)):
        count = point.gpus.get(role)
        if count and not point.shared_gpus:  # A shared GPU's power belongs to neither role.
            quotients[f"{role}_gpu_energy_j"] = (joules(role), 1)
            quotients[f"{role}_avg_power_w"] = (joules(role), window.seconds * count)
            quotients[f"{role}_joules_per_{kind}_token"] = (joules(role), tokens)
    return {
        key: round(energy / divisor, 3 if key.endswith(("_w", "_j")) else 6)
        for key, (energy, divisor) in quotients.items()
        if divisor
    }
