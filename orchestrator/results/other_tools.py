"""Reads the result files of InferenceX, `vllm bench serve` and `sglang.bench_serving` as runs.

Such runs can be compared and ranked with orch's own. To support another tool, add a `Tool`, teach
`_tool_of` to recognise its results, and map its keys to a point's in `_read_point`.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from orchestrator.results.runs import Results, Run, require_results
from orchestrator.results.schema.point import (
    LATENCIES,
    METHOD_VERSION,
    THROUGHPUTS,
    Lengths,
    Point,
)
from orchestrator.results.schema.records import RunRecord
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.results.verdict import judge_other_tool, with_verdict
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.filesystem import open_text
from orchestrator.spec.schema.sweep import Sweep

MAX_BYTES = 1 << 28
MAX_RUNS = 1024
SAME_WORKLOAD_RATIO = 1.2  # Runs whose mean lengths are within this factor have the same workload.
_SAME_SWEEP_RATIO = 1.1  # The mean lengths of one sweep's points differ this much by chance.

_Result = Mapping[str, Any]  # One point, as another tool has written it.

_WORKLOAD_FIELDS = ("isl", "osl", "is_one_of_rates", "dataset", "dataset_digest")
_LABEL_KEYS = ("hw", "framework", "precision", "spec_decoding", "label", "tag")
_LAYOUT_KEYS = [
    f"{role}{size}"
    for role in ("", "prefill_", "decode_")
    for size in ("num_workers", "tp", "ep", "dp_attention")
]


class Tool(NamedTuple):
    """A benchmark program whose result files orch can read."""

    name: str
    method: str  # A phrase that says how the tool's defaults differ from orch's.


INFERENCEX = Tool(
    "InferenceX",
    "its prompts are consecutive token ids (--prompts inferencex), and its TTFT ends at the "
    "first chunk, even an empty one",
)
VLLM = Tool(
    "vllm bench serve",
    "by default its lengths are fixed (--range-ratio 1) and it sends no warm-up (--warmups 0), "
    "and its TTFT ends at the first chunk, even an empty one",
)
SGLANG = Tool(
    "sglang.bench_serving",
    "by default its lengths start at 1 (--range-ratio 0) and it warms up with one request "
    "(--warmups 1). Its file shows failed requests only with --output-details",
)
TOOLS = {tool.name: tool for tool in (INFERENCEX, VLLM, SGLANG)}


def read_any_results(path: Path) -> Results:
    """Read the results at a path, whether orch or another benchmark tool wrote them."""
    return read_other_tools_results(path) or require_results(path)


def read_other_tools_results(path: Path) -> Results | None:
    """Read another benchmark tool's result file, or a folder of such files.

    Return None for a folder that has no such file, or that has a run of orch's own.
    """
    if path.is_file():
        runs = _read_runs([path], path)
        if not runs:
            raise _not_a_run(
                path,
                "has no benchmark result that orch can read, with fixed input and output lengths",
            )
        return Results(path, path.name, is_suite=False, runs=runs, failures={})
    if RunFolder(path).runs():
        return None
    files = sorted(file for file in path.glob("[!.]*.json*") if file.is_file())
    # InferenceX keeps each raw result beside its aggregate, and only the aggregate counts the GPUs.
    files = [file for file in files if not file.with_name(f"agg_{file.name}").exists()]
    runs = _read_runs(files, path)
    return Results(path, str(path), is_suite=False, runs=runs, failures={}) if runs else None


def align_workloads(sides: Sequence[Results]) -> list[Results]:
    """Relabel other tools' runs with the workload of a similar run, so that their points pair up.

    Tools describe one workload differently: by its longest request, by its mean, or not at all.
    A run that is similar to no other run keeps its own workload, and orch's runs never change.
    """
    references = [run for side in sides for run in side.runs if not run.tool and run.points]

    def align(run: Run) -> Run:
        if not run.tool:
            return run
        nearest = min(references, key=lambda other: _workload_ratio(run, other), default=None)
        if not nearest or _workload_ratio(run, nearest) > SAME_WORKLOAD_RATIO:
            references.append(run)
            return run
        workload = {name: getattr(nearest.points[0], name) for name in _WORKLOAD_FIELDS}
        points = [msgspec.structs.replace(point, **workload) for point in run.points]
        return replace(run, record=replace(run.record, sweep=nearest.record.sweep), points=points)

    return [replace(side, runs=[align(run) for run in side.runs]) for side in sides]


def length_ratio(a: Lengths, b: Lengths) -> float:
    """Return the largest factor by which the mean input or the mean output lengths differ.

    The factor is 1 for equal lengths, and infinite if any length is not known.
    """
    if not (a.mean_input and a.mean_output and b.mean_input and b.mean_output):
        return math.inf
    pairs = ((a.mean_input, b.mean_input), (a.mean_output, b.mean_output))
    return max(max(pair) / min(pair) for pair in pairs)


def _workload_ratio(run: Run, other: Run) -> float:
    """Return the factor between two runs' request lengths, or infinity if their traffic differs."""
    a, b = run.points[0], other.points[0]
    if b.trace or a.request_rate not in (b.request_rate, *other.record.sweep.rates):
        return math.inf
    if (a.isl, a.osl) == (b.isl, b.osl):
        return 1
    return length_ratio(_mean_lengths(a), _mean_lengths(b))


def _mean_lengths(point: Point) -> Lengths:
    return point.achieved if point.achieved.mean_input else Lengths(point.isl, point.osl)


def _not_a_run(path: Path, message: str) -> InputError:
    remedy = (
        "Name a run's folder, or a result of InferenceX, vllm bench serve or sglang.bench_serving."
    )
    return InputError.of("not-a-run", message, remedy, Origin(str(path)))


def _read_runs(files: Sequence[Path], root: Path) -> list[Run]:
    """Read the files' results, and make one run of those that differ only in their concurrency.

    `root` is the file or the folder that the user named.
    """
    by_deployment: dict[tuple[object, ...], list[Run]] = {}
    repeats: Counter[tuple[str, int]] = Counter()
    run_count = 0
    for single in (run for file in files for run in _read_one_point_runs(file, root)):
        (point,) = single.points
        deployment = (single.tool, single.name, point.model_id, point.simulated)
        runs = by_deployment.setdefault(deployment, [])
        run = next((run for run in runs if _workload_ratio(single, run) <= _SAME_SWEEP_RATIO), None)
        if not run:
            run_count += 1
            if run_count > MAX_RUNS:
                message = f"has over {MAX_RUNS} different deployments and workloads"
                raise InputError.of(
                    "input-too-large",
                    message,
                    "Name a file or a folder with fewer results.",
                    Origin(str(root)),
                )
            run = replace(single, entry=f"{single.name} #{run_count}", points=[])
            runs.append(run)
        level = (run.entry, point.max_concurrency)
        repeats[level] += 1
        sweep = run.record.sweep
        run.points.append(
            msgspec.structs.replace(point, isl=sweep.isl, osl=sweep.osl, repeat=repeats[level])
        )
    return [
        replace(run, points=sorted(run.points, key=lambda point: point.slot))
        for runs in by_deployment.values()
        for run in runs
    ]


def _read_one_point_runs(file: Path, root: Path) -> Iterator[Run]:
    """Yield a run with a single point for each result in the file that a known tool wrote."""
    for result in _read_json_objects(file):
        tool = _tool_of(result)
        if not tool:
            continue
        try:
            point = _read_point(result, tool)
            sweep = Sweep(isl=point.isl, osl=point.osl, request_rate=point.slot.rate or None)
        except (ValueError, TypeError, KeyError, ArithmeticError, msgspec.MsgspecError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
            message = f"has a result of {tool.name} that cannot be used: {why}"
            raise _not_a_run(file, message) from None
        name = _deployment_name(result) or (root.name if root == file else tool.name)
        record = RunRecord(name, "", point.model_id, point.simulated, sweep)
        yield Run(file, name, record, [point], accuracy=None, tool=tool.name)


def _read_json_objects(path: Path) -> list[_Result]:
    """Read a file that has one JSON object, a list of objects, or one object on each line."""
    try:
        with open_text(path) as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            message = f"is over {MAX_BYTES >> 20} MiB"
            remedy = "Save the result without the details of each request."
            raise InputError.of("input-too-large", message, remedy, Origin(str(path)))
        try:
            content = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            content = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (OSError, EOFError, ValueError, RecursionError) as error:
        raise _not_a_run(path, f"cannot be read as JSON: {error}") from None
    items = content if isinstance(content, list) else [content]
    return [item for item in items if isinstance(item, dict)]


def _tool_of(result: _Result) -> Tool | None:
    """Tell from a result's keys which tool wrote it. Return None if no known tool did."""
    # InferenceX's agentic results have no lengths, and are not read.
    if {"conc", "tput_per_gpu", "isl", "osl"} <= result.keys():
        return INFERENCEX
    if not {"completed", "output_throughput"} <= result.keys():
        return None
    if "input_throughput" in result and "total_token_throughput" not in result:
        return SGLANG
    # InferenceX's client is a fork of an old client of vLLM's, and adds this percentile.
    return INFERENCEX if {"best_of", "p99.9_ttft_ms"} <= result.keys() else VLLM


def _deployment_name(result: _Result) -> str:
    """Name the deployment in another benchmark tool's result, as in "mi355x sglang tp=8"."""
    labels = [str(result[key]) for key in _LABEL_KEYS if result.get(key) not in (None, "", "none")]
    sizes = [
        f"{key}={result[key]}" for key in _LAYOUT_KEYS if result.get(key) not in (None, 1, "false")
    ]
    return " ".join([*labels, *sizes])


def _read_point(result: _Result, tool: Tool) -> Point:
    """Convert one result of another tool into a point, and give the point its verdict."""
    fields = _aggregate_fields(result) if "conc" in result else _client_fields(result)
    fields |= {
        "simulated": result.get("simulated") is True,
        "model_id": _model_of(result),
        "date": str(result.get("date") or ""),
        "is_one_of_rates": "request_rate" in fields,
        "unmeasured": [name for name in ("ttft", "tpot") if not fields[f"median_{name}_ms"]],
        "failed": fields["num_prompts"] - fields["completed"],
        "repeat": 1,
        "method": METHOD_VERSION,
        "verdict": "unverified",
        "reasons": [],
        "notes": [],
    }
    point = msgspec.convert(fields, Point, strict=False)
    reasons = judge_other_tool(
        point, tool.name, result.get("dataset_name"), counts_requests="completed" in result
    )
    return with_verdict(point, reasons)


def _model_of(result: _Result) -> str:
    server_info = result.get("server_info")
    served = server_info.get("model_path") if isinstance(server_info, dict) else None
    return str(result.get("model_id") or result.get("model") or served or "")


def _client_fields(result: _Result) -> dict[str, Any]:
    """Return a point's fields from the file that a benchmark client writes after one point."""
    result = {key.replace("e2e_latency", "e2el"): value for key, value in result.items()}
    completed = int(result["completed"])
    inputs, outputs = result["total_input_tokens"], result["total_output_tokens"]
    means = Lengths(inputs / completed, outputs / completed) if completed else Lengths()
    sent = max(
        completed + int(result.get("failed") or 0),
        int(result.get("num_prompts") or 0),
        # sglang.bench_serving does not say how many it sent, but its details list every request.
        len(result.get("errors") or ()),
    )
    total_throughput = (
        result.get("total_token_throughput") or (inputs + outputs) / result["duration"]
    )
    fields = _figures(result, latency_suffix="_ms", to_ms=1) | {
        "total_token_throughput": total_throughput,
        "isl": _nominal_length(result, "random_input_len", means.mean_input),
        "osl": _nominal_length(result, "random_output_len", means.mean_output),
        "achieved": msgspec.to_builtins(means),
        "max_concurrency": result.get("max_concurrency")
        or sent,  # None means that there is no cap.
        "num_prompts": sent,
        "completed": completed,
        "gpus": {},
    }
    if rate := _positive_number(result.get("request_rate")):
        fields["request_rate"] = rate
    return fields


def _nominal_length(result: _Result, key: str, mean: float | None) -> object:
    """Return the input or output length under which to file another benchmark tool's result.

    That is the length asked for, `result[key]`, if the prompts were random, and otherwise `mean`.
    """
    is_random = str(result.get("dataset_name")).startswith("random")
    if is_random and result.get(key):
        return result[key]
    return max(round(mean or 1), 1)


def _aggregate_fields(result: _Result) -> dict[str, Any]:
    """Return a point's fields from one of InferenceX's aggregated results.

    That format has throughputs per GPU and latencies in seconds, and does not count the requests.
    """
    gpus = {role: int(result.get(f"num_{role}_gpu") or 0) for role in ("prefill", "decode")}
    if not all(gpus.values()):
        sizes = (int(result.get(key) or 1) for key in ("tp", "pp", "num_workers"))
        gpus = {"server": math.prod(sizes) if "tp" in result else sum(gpus.values())}
    gpu_count = sum(gpus.values())
    output_per_gpu = _positive_number(result.get("output_tput_per_gpu"))
    return _figures(result, latency_suffix="", to_ms=1000) | {
        "total_token_throughput": result["tput_per_gpu"] * gpu_count,
        "output_throughput": output_per_gpu and output_per_gpu * gpus.get("decode", gpu_count),
        "isl": result["isl"],
        "osl": result["osl"],
        "max_concurrency": result["conc"],
        "num_prompts": 0,
        "completed": 0,
        "gpus": gpus,
    }


def _figures(result: _Result, *, latency_suffix: str, to_ms: int) -> dict[str, Any]:
    """Return a result's throughputs and latencies under orch's keys, with None for missing ones.

    The tool's latency keys end in `latency_suffix`, and `to_ms` converts their values to ms.
    """
    figures = {key: _positive_number(result.get(key)) for key in THROUGHPUTS}
    for key in LATENCIES:
        name = key.removesuffix("_ms") + latency_suffix
        latency = _positive_number(result.get(name) or result.get(name.replace("median", "p50")))
        figures[key] = latency * to_ms if latency else None
    return figures


def _positive_number(value: object) -> float | None:
    """Return the value as a float, or None unless it is a finite number above zero.

    Other tools write 0, NaN or Infinity for a figure that they did not measure.
    """
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None
