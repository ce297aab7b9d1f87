"""Reads the result files of InferenceX, `vllm bench serve` and `sglang.bench_serving` as runs."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from orchestrator.results import Point, Reason, RunRecord
from orchestrator.results.runs import Results, Run, require_results
from orchestrator.results.schema.point import LATENCIES, METHOD_VERSION, THROUGHPUTS, Lengths
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.results.verdict import MAX_FAILED_FRACTION, with_verdict
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.filesystem import open_text
from orchestrator.spec.schema.sweep import Sweep

MAX_BYTES = 1 << 28
MAX_RUNS = 1024
NEAR = 1.2  # Mean lengths within this factor are taken for the same workload.
_SAME = 1.1  # The means of one sweep's points differ by chance.
_SAME_LENGTHS = 1.03

_Row = Mapping[str, Any]
_OF_THE_WORKLOAD = ("isl", "osl", "is_one_of_rates", "dataset", "dataset_digest")
_LABELS = ("hw", "framework", "precision", "spec_decoding", "label", "tag")
_LAYOUT = [
    f"{role}{size}"
    for role in ("", "prefill_", "decode_")
    for size in ("num_workers", "tp", "ep", "dp_attention")
]
_REMEDY = (
    "Name a run's folder, or a result of InferenceX, vllm bench serve or sglang.bench_serving."
)


class Tool(NamedTuple):
    name: str
    method: str  # how its defaults differ from orch's


INFERENCEX = Tool(
    "InferenceX",
    "its prompts are runs of token ids (--prompts inferencex), and its TTFT ends at the first "
    "chunk, even an empty one",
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
    return read_other_tools_results(path) or require_results(path)


def read_other_tools_results(path: Path) -> Results | None:
    """Reads another tool's file, or a folder that has such files and no run of orch's."""
    if path.is_file():
        runs = _runs([(path, row) for row in _rows_in(path) if _tool_of(row)], path)
        if not runs:
            message = "has no known result of fixed lengths"
            raise InputError.of("not-a-run", message, _REMEDY, Origin(str(path)))
        return Results(path, path.name, False, runs, {})
    if RunFolder(path).runs():
        return None
    files = sorted(file for file in path.glob("[!.]*.json*") if file.is_file())
    # InferenceX keeps a raw result beside its aggregate, which alone has the GPUs.
    files = [file for file in files if not file.with_name(f"agg_{file.name}").exists()]
    runs = _runs([(file, row) for file in files for row in _rows_in(file) if _tool_of(row)], path)
    return Results(path, str(path), False, runs, {}) if runs else None


def align_workloads(sides: Sequence[Results]) -> list[Results]:
    """Files another tool's run under the workload of the nearest other run, if one is near.

    Tools name one workload differently: by its longest request, by its mean, or not at all.
    """
    known = [run for side in sides for run in side.runs if not run.tool]

    def refiled(run: Run) -> Run:
        distances = ((_distance(run, other), n) for n, other in enumerate(known) if other.points)
        distance, nearest = min(distances, default=(math.inf, 0))
        if distance > NEAR:
            known.append(run)
            return run
        record, first = known[nearest].record, known[nearest].points[0]
        keys = {key: getattr(first, key) for key in _OF_THE_WORKLOAD}
        points = [msgspec.structs.replace(point, **keys) for point in run.points]
        return replace(run, record=replace(run.record, sweep=record.sweep), points=points)

    return [replace(s, runs=[refiled(x) if x.tool else x for x in s.runs]) for s in sides]


def method_notes(pairs: Sequence[tuple[tuple[Run, Point], tuple[Run, Point]]]) -> Iterator[str]:
    """Says what differs in the measuring, wherever another tool has measured one of a pair."""
    pairs = [pair for pair in pairs if any(run.tool for run, _ in pair)]
    for (left, a), (right, b) in pairs:
        for tool in {left.tool, right.tool} - {""} if left.tool != right.tool else ():
            yield f"{tool} differs from orch in its method: {TOOLS[tool].method}"
        if math.inf > _ratio(a.achieved, b.achieved) > _SAME_LENGTHS:
            had = (f"{x.achieved.mean_input:,.0f}/{x.achieved.mean_output:,.0f}" for x in (a, b))
            yield (
                f"at {a.slot.load_level} the mean lengths are {' and '.join(had)}, "
                "which alone changes throughput and latency"
            )
        if a.num_prompts and b.num_prompts and a.num_prompts != b.num_prompts:
            yield f"at {a.slot.load_level}, A sent {a.num_prompts} requests and B {b.num_prompts}"


def have_unlike_lengths(a: Point, b: Point) -> bool:
    """Two tools may state the same lengths and draw very different ones."""
    return math.inf > _ratio(a.achieved, b.achieved) > NEAR


def _ratio(a: Lengths, b: Lengths) -> float:
    pairs = zip(*map(msgspec.structs.astuple, (a, b)), strict=True)
    return max(max(x / y, y / x) if x and y else math.inf for x, y in pairs)


def _distance(run: Run, other: Run) -> float:
    a, b = run.points[0], other.points[0]
    if b.trace or a.request_rate not in (b.request_rate, *other.record.sweep.rates):
        return math.inf
    means = (x.achieved if x.achieved.mean_input else Lengths(x.isl, x.osl) for x in (a, b))
    return 1 if (a.isl, a.osl) == (b.isl, b.osl) else _ratio(*means)


def _rows_in(path: Path) -> list[_Row]:
    """A file has one result, a list of them, or one to a line."""
    try:
        with open_text(path) as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            message, remedy = f"is over {MAX_BYTES >> 20} MiB", "Save it without its details."
            raise InputError.of("input-too-large", message, remedy, Origin(str(path)))
        try:
            found = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            found = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (OSError, EOFError, ValueError, RecursionError) as error:
        message = f"cannot be read as JSON: {error}"
        raise InputError.of("not-a-run", message, _REMEDY, Origin(str(path))) from None
    return [row for row in (found if isinstance(found, list) else [found]) if isinstance(row, dict)]


def _tool_of(row: _Row) -> Tool | None:
    if {"conc", "tput_per_gpu", "isl", "osl"} <= row.keys():  # An agentic one has no lengths.
        return INFERENCEX
    if not ("completed" in row and "output_throughput" in row):
        return None
    if "input_throughput" in row and "total_token_throughput" not in row:
        return SGLANG
    # InferenceX's client is a fork of an old one of vLLM's, and adds this percentile.
    return INFERENCEX if "best_of" in row and "p99.9_ttft_ms" in row else VLLM


def _runs(rows: Sequence[tuple[Path, _Row]], root: Path) -> list[Run]:
    """Rows that differ only in their concurrency make one run."""
    found: dict[tuple[object, ...], list[Run]] = {}
    repeats, count = Counter[tuple[str, int]](), 0
    for file, row in rows:
        new = _run_of(file, row, root)
        point = new.points[0]
        alike = found.setdefault((new.tool, new.name, point.model_id, point.simulated), [])
        if not (run := next((x for x in alike if _distance(new, x) <= _SAME), None)):
            count += 1
            alike.append(run := replace(new, entry=f"{new.name} #{count}", points=[]))
        if count > MAX_RUNS:
            message = f"has over {MAX_RUNS} different deployments and workloads"
            raise InputError.of("input-too-large", message, "Keep fewer.", Origin(str(root)))
        repeats[place := (run.entry, point.max_concurrency)] += 1
        own = {"isl": run.record.sweep.isl, "osl": run.record.sweep.osl, "repeat": repeats[place]}
        run.points.append(msgspec.structs.replace(point, **own))
    runs = (run for alike in found.values() for run in alike)
    return [replace(run, points=sorted(run.points, key=lambda point: point.slot)) for run in runs]


def _run_of(file: Path, row: _Row, root: Path) -> Run:
    tool = _tool_of(row)
    assert tool
    try:
        point, name = _point(row, tool), _name_of(row) or (root.name if root == file else tool.name)
        sweep = Sweep(isl=point.isl, osl=point.osl, request_rate=point.slot.rate or None)
    except (ValueError, TypeError, KeyError, ArithmeticError, msgspec.MsgspecError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        message = f"has a result of {tool.name} that cannot be used: {why}"
        raise InputError.of("not-a-run", message, _REMEDY, Origin(str(file))) from None
    record = RunRecord(name, "", point.model_id, point.simulated, sweep)
    return Run(file, name, record, [point], None, tool=tool.name)


def _name_of(row: _Row) -> str:
    labels = [str(row[key]) for key in _LABELS if row.get(key) not in (None, "", "none")]
    sizes = [f"{key}={row[key]}" for key in _LAYOUT if row.get(key) not in (None, 1, "false")]
    return " ".join([*labels, *sizes])


def _point(row: _Row, tool: Tool) -> Point:
    keys = _aggregated(row) if "conc" in row else _raw(row)
    on = f" on {row['dataset_name']}" if row.get("dataset_name") else ""
    said = f"{tool.name} measured it{on}, and checked no text"
    reasons = [Reason("unverified", "other-tool", said)]
    sent, failed = keys["num_prompts"], keys["num_prompts"] - keys["completed"]
    if failed:
        said = f"{failed} of its {sent} requests failed"
        is_grave = failed > MAX_FAILED_FRACTION * sent
        reasons.append(Reason("invalid" if is_grave else "unverified", "requests-failed", said))
    elif row.get("completed") == 0:
        reasons.append(Reason("invalid", "requests-failed", "none of its requests succeeded"))
    plain = {
        "verdict": "unverified",
        "reasons": [],
        "notes": [],
        "repeat": 1,
        "method": METHOD_VERSION,
    }
    given = {
        "simulated": row.get("simulated") is True,
        "model_id": str(row.get("model_id") or row.get("model") or _served(row) or ""),
        "date": str(row.get("date") or ""),
        "is_one_of_rates": "request_rate" in keys,
        "unmeasured": [name for name in ("ttft", "tpot") if not keys[f"median_{name}_ms"]],
        "failed": failed,
    }
    return with_verdict(msgspec.convert(plain | given | keys, Point, strict=False), reasons)


def _served(row: _Row) -> object:
    with contextlib.suppress(KeyError, TypeError):
        return row["server_info"]["model_path"]
    return None


def _raw(row: _Row) -> dict[str, Any]:
    row = {key.replace("e2e_latency", "e2el"): value for key, value in row.items()}
    done = int(row["completed"])
    totals = [row["total_input_tokens"], row["total_output_tokens"]]
    means = [total / done if done else None for total in totals]
    is_random = str(row.get("dataset_name")).startswith("random")
    stated = [row.get(f"random_{side}_len") if is_random else None for side in ("input", "output")]
    isl, osl = (own or max(round(mean or 1), 1) for own, mean in zip(stated, means, strict=True))
    # sglang.bench_serving does not say how many it sent, but its details list every request.
    counts = (row.get("num_prompts") or 0, len(row.get("errors") or ()))
    count = max(done + int(row.get("failed") or 0), *map(int, counts))
    return dict(_figures(row, 1, "_ms")) | {
        "total_token_throughput": row.get("total_token_throughput")
        or sum(totals) / row["duration"],
        "isl": isl,
        "osl": osl,
        "achieved": msgspec.to_builtins(Lengths(*means)),
        "max_concurrency": row.get("max_concurrency") or count,  # None is no cap.
        **({"request_rate": rate} if (rate := _number(row.get("request_rate"))) else {}),
        "num_prompts": count,
        "completed": done,
        "gpus": {},
    }


def _aggregated(row: _Row) -> dict[str, Any]:
    """It has no counts of requests, and its latencies are in seconds."""
    gpus = {role: int(row.get(f"num_{role}_gpu") or 0) for role in ("prefill", "decode")}
    if not all(gpus.values()):
        sizes = (int(row.get(key) or 1) for key in ("tp", "pp", "num_workers"))
        gpus = {"server": math.prod(sizes) if "tp" in row else sum(gpus.values())}
    every, output = sum(gpus.values()), _number(row.get("output_tput_per_gpu"))
    return dict(_figures(row, 1000, "")) | {
        "total_token_throughput": row["tput_per_gpu"] * every,
        "output_throughput": output and output * gpus.get("decode", every),
        "isl": row["isl"],
        "osl": row["osl"],
        "max_concurrency": row["conc"],
        "num_prompts": 0,
        "completed": 0,
        "gpus": gpus,
    }


def _figures(row: _Row, to_ms: int, suffix: str) -> Iterator[tuple[str, float | None]]:
    yield from ((key, _number(row.get(key))) for key in THROUGHPUTS)
    for key in LATENCIES:
        name = key.removesuffix("_ms")
        value = _number(row.get(name + suffix) or row.get(name.replace("median", "p50") + suffix))
        yield key, value and value * to_ms


def _number(value: object) -> float | None:
    """Those tools write 0, NaN or Infinity for what they did not measure."""
    with contextlib.suppress(TypeError, ValueError):
        return number if 0 < (number := float(str(value))) < math.inf else None
    return None
