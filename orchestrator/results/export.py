"""A run's points in InferenceX's formats, and as a table for spreadsheets."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from orchestrator.results import Point
from orchestrator.results.load_level import LoadLevel
from orchestrator.results.runs import Run
from orchestrator.results.schema.point import ENERGY
from orchestrator.spec.filesystem import safe_file_name
from orchestrator.spec.plan import Group, Plan

_STATISTICS = [
    f"{statistic}_{metric}_ms"
    for metric in ("ttft", "tpot", "itl", "e2el")
    for statistic in ("mean", "median", "std", "p90", "p99", "p99.9")
]
_RAW_KEYS = (
    "date", "backend", "model_id", "tokenizer_id", "best_of", "num_prompts", "request_rate",
    "burstiness", "max_concurrency", "duration", "benchmark_start_time_unix",
    "benchmark_end_time_unix", "completed", "total_input_tokens", "total_output_tokens",
    "request_throughput", "request_goodput:", "output_throughput", "total_token_throughput",
    "input_lens", "output_lens", *_STATISTICS,
)  # fmt: skip
_POWER_SCHEMA = 2
_INFERENCEX_NAMES = {"trtllm": "trt"}
_OWN_KEYS = ("simulated", "verdict", "reasons", "failed")
_COLUMNS = (
    "model_id", "simulated", "verdict", "isl", "osl", "max_concurrency", "repeat", "num_prompts",
    "completed", "failed", "duration", "request_throughput", "output_throughput",
    "total_token_throughput", *_STATISTICS,
)  # fmt: skip
_OCCASIONAL_COLUMNS = (
    "trace", "canonical", "p90_interactivity", "peak_streaming", "offered_rate", "achieved_rate",
    "sustained", "request_rate", "dataset", "cache_hit_asked",
    "cache_hit_achieved", *ENERGY,
)  # fmt: skip


def raw_result(point: Point) -> dict[str, Any]:
    """InferenceX's scripts divide by every latency, so one that was not measured is left out."""
    document, absent = point.as_json(), _unmeasured(point)
    return {key: document[key] for key in (*_RAW_KEYS, *_OWN_KEYS) if key not in absent}


def _unmeasured(point: Point) -> set[str]:
    """The statistics that the point lacks, and all those of a latency that has no mean."""
    document = point.as_json()
    return {
        key
        for key in _STATISTICS
        if document[key] is None or not point.figure(f"mean_{key.partition('_')[2]}")
    }


def aggregated_result(point: Point, plan: Plan) -> dict[str, Any]:
    """What InferenceX's process_result.py makes of the raw result. Labels come from the plan."""
    document, is_disaggregated = point.as_json(), len(plan.groups) > 1
    result = {
        "hw": "simulated" if point.simulated else plan.labels.hardware,
        "conc": point.max_concurrency,
        "image": plan.ranks[-1].image or "",
        "model": point.model_id,
        "infmax_model_prefix": plan.labels.model,
        "framework": _framework(plan),
        "precision": plan.labels.precision,
        "spec_decoding": "mtp" if plan.groups[-1].mtp else "none",
        "disagg": is_disaggregated,
        "recipe_fingerprint": "",
        "isl": point.isl,
        "osl": point.osl,
        "is_multinode": is_disaggregated,
    }
    for group in plan.groups:
        result |= _layout(group)
    result |= point.per_gpu
    for key in sorted({*_STATISTICS} - _unmeasured(point), key=_STATISTICS.index):
        name, ms = key.removesuffix("_ms"), document[key]
        result[name] = ms / 1000
        if "tpot" in name:
            result[name.replace("tpot", "intvty")] = 1000 / ms if ms else None
    result |= {"power_metric_schema_version": _POWER_SCHEMA, "power_valid": point.power_valid}
    return result | {key: document[key] for key in (*ENERGY, *_OWN_KEYS) if key in document}


def _framework(plan: Plan) -> str:
    engine = _INFERENCEX_NAMES.get(plan.engine, plan.engine)
    if plan.frontend == "dynamo":
        return f"dynamo-{engine}"
    return engine + ("-disagg" if len(plan.groups) > 1 else "")


def _layout(group: Group) -> dict[str, Any]:
    dp, ep = group.sizes
    sizes = {
        "tp": group.gpus // group.shape.pp,
        "pp": group.shape.pp,
        "dcp_size": 1,
        "pcp_size": 1,
        "ep": ep,
        "dp_attention": str(dp > 1 or (group.dp_attention and not group.changed_sizes)).lower(),
    }
    if group.role == "server":
        return sizes | ({"num_workers": group.workers} if group.workers > 1 else {})
    own = {
        f"{group.role}_{key}": value
        for key, value in (sizes | {"num_workers": group.workers}).items()
    }
    return own | {f"num_{group.role}_gpu": group.workers * group.gpus}


def is_exportable(point: Point) -> bool:
    """InferenceX has another format for replays, and none for datasets."""
    return point.verdict != "invalid" and not (point.trace or point.dataset)


def exported_files(runs: Sequence[Run]) -> dict[str, bytes]:
    files = {"points.csv": _as_csv(runs)}
    for run in runs:
        for point in filter(is_exportable, _points_of(run)):
            name = f"{safe_file_name(run.entry or run.record.name)}-{point.name}.json"
            files[name] = json.dumps(raw_result(point) | _accuracy_of(run)).encode()
            if plan := run.record.plan:
                aggregate = aggregated_result(point, plan) | _accuracy_of(run)
                files[f"agg_{name}"] = json.dumps(aggregate, indent=2).encode()
    return files


def _points_of(run: Run) -> list[Point]:
    return [msgspec.structs.replace(p, model_id=p.model_id or run.record.model) for p in run.points]


def _accuracy_of(run: Run) -> dict[str, object]:
    if not run.accuracy:
        return {}
    return {
        "accuracy": run.accuracy.score,
        "accuracy_stderr": run.accuracy.stderr,
        "accuracy_task": run.accuracy.task,
        "accuracy_metric": run.accuracy.metric,
    }


def _csv_rows(run: Run) -> Iterator[dict[str, object]]:
    """Yield a row for each point, or one row for a run that only evaluated accuracy."""
    groups = run.plan.groups if run.plan else ()
    head = {"name": run.name} | {group.role: f"{group.workers} x {group.label}" for group in groups}
    rows = [_csv_cells(point, run) for point in _points_of(run)]
    if run.accuracy and not rows:
        rows = [{"model_id": run.record.model, "simulated": run.simulated}]
    for row in rows:
        axes = {key: value for key, value in run.axes.items() if key not in ("name", *row)}
        yield head | row | axes | _accuracy_of(run)


def _csv_cells(point: Point, run: Run) -> dict[str, object]:
    document, slo = point.as_json(), run.record.sweep.slo
    return (
        {key: document[key] for key in _COLUMNS}
        | dict.fromkeys(_unmeasured(point))
        | point.per_gpu
        | {key: document[key] for key in _OCCASIONAL_COLUMNS if key in document}
        | {"reasons": "; ".join(point.reasons)}
        | _observed(point)
        | {"request_goodput": point.request_goodput}
        | {f"goodput_{name}_limit_ms": ms for name, ms in point.goodput_limits_ms.items()}
        | ({"meets_slo": LoadLevel([point]).meets(slo)} if slo else {})
        | {"gpus": point.gpu_count or None, "interactivity": point.interactivity}
    )


def _as_csv(runs: Sequence[Run]) -> bytes:
    rows = [row for run in runs for row in _csv_rows(run)]
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(k for r in rows for k in r)))
    writer.writeheader()
    writer.writerows({key: _as_text(cell) for key, cell in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel reads a legacy encoding


def _observed(point: Point) -> dict[str, object]:
    found = point.bottleneck
    named = {"bottleneck": found.stage, "bottleneck_cause": found.cause} if found else {}
    return {**named, **{f"ttft_{stage}_ms": ms for stage, ms in point.ttft_stages_ms.items()}}


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@")
    return f"'{cell}" if is_formula else cell
