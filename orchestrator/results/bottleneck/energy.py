"""Computes the GPUs' power and energy during a point, by InferenceX's method and with its keys."""

import math
from collections.abc import Sequence

from orchestrator.results.bottleneck.summary import SourceSummary, Window
from orchestrator.results.schema.point import Point

_MAX_GAP_SECONDS = 3
_MIN_MEMORY_GIB = 1  # A GPU that has less memory in use serves no model.


def why_energy_is_unknown(
    point: Point, gpus: Sequence[SourceSummary], window: Window
) -> str | None:
    """Say why the GPUs' samples cannot give the point's energy, or return None if they can."""
    reporting = [gpu for gpu in gpus if gpu.reports_any("power_w")]
    if len(reporting) != point.gpu_count:
        return f"{len(reporting)} of the {point.gpu_count} GPUs reported their power"
    for gpu in reporting:
        name = f"GPU {gpu.names['gpu']} on {gpu.names['host']}"
        power = gpu.metrics["power_w"]
        if not math.isclose(power.covered_seconds, window.seconds, abs_tol=1e-3):
            return f"the power samples of {name} do not cover the whole point"
        if power.longest_gap > _MAX_GAP_SECONDS:
            return f"the power samples of {name} have a gap of {power.longest_gap:.1f} s"
        memory = gpu.mean("memory_gib")
        if memory is not None and memory < _MIN_MEMORY_GIB:
            return f"{name} holds no model, so orch is not sampling the GPUs that the engine uses"
    return None


def energy_fields(point: Point, gpus: Sequence[SourceSummary], window: Window) -> dict[str, float]:
    """Return the point's figures of power and energy, by the names of the point's fields.

    A name that starts with a role covers that role's GPUs. Every other name covers all the GPUs.
    """
    inputs = point.total_input_tokens or 0
    outputs = point.total_output_tokens or 0
    joules = _joules_of(gpus)
    quotients = {
        "total_gpu_energy_j": (joules, 1),
        "avg_total_gpu_power_w": (joules, window.seconds),
        "avg_power_w": (joules, window.seconds * len(gpus)),
        "joules_per_successful_query": (joules, point.completed),
        "joules_per_input_token": (joules, inputs),
        "joules_per_output_token": (joules, outputs),
        "joules_per_total_token": (joules, inputs + outputs),
    }
    for role, kind, tokens in (("prefill", "input", inputs), ("decode", "output", outputs)):
        gpu_count = point.gpus.get(role)
        if gpu_count and not point.shared_gpus:  # A shared GPU's power belongs to neither role.
            role_joules = _joules_of([gpu for gpu in gpus if gpu.names["role"] == role])
            quotients[f"{role}_gpu_energy_j"] = (role_joules, 1)
            quotients[f"{role}_avg_power_w"] = (role_joules, window.seconds * gpu_count)
            quotients[f"{role}_joules_per_{kind}_token"] = (role_joules, tokens)
    return {
        name: round(energy / divisor, 3 if name.endswith(("_w", "_j")) else 6)
        for name, (energy, divisor) in quotients.items()
        if divisor
    }


def _joules_of(gpus: Sequence[SourceSummary]) -> float:
    return sum(gpu.metrics["power_w"].integral for gpu in gpus)
