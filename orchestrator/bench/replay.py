"""Trace replay: aiperf's command, and its records as a measurement like any other."""

import hashlib
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.bench.generator import Measurement
from orchestrator.bench.messages import Batch, Outcome, Report, Request, Target
from orchestrator.config.sweep import AGENTX, Sweep
from orchestrator.diagnostics import InputError, Origin

CANONICAL_SECONDS = 900
RECORDS = "profile_export.jsonl"
DEFINITIONS = {
    "tput_per_gpu": "input and output tokens, cached or not, from the first request to the last "
    "answer, per second and per GPU",
    "p90_interactivity": "tokens/s per user, as 1000 / the 90th percentile of TPOT in ms",
}

# As InferenceX runs it.
_SCENARIO = (
    "--scenario=inferencex-agentx-mvp",
    "--trajectory-start-min-ratio=0.25",
    "--trajectory-start-max-ratio=0.75",
    "--warmup-grace-period=1800",
)
_CORPUS = ("--public-dataset=semianalysis_cc_traces_weka_062126", "--num-dataset-entries=393")
_SEED = 42


class _Metadata(msgspec.Struct):
    request_start_ns: int
    request_end_ns: int
    benchmark_phase: str = "profiling"
    was_cancelled: bool = False


class _Metric(msgspec.Struct):
    value: Any


class _Record(msgspec.Struct):
    metadata: _Metadata
    metrics: dict[str, _Metric] = {}
    error: dict[str, Any] | None = None

    def get(self, name: str, default: Any = 0) -> Any:
        return self.metrics[name].value if name in self.metrics else default


def trace_files(trace: str) -> list[Path]:
    """Raises InputError if it is a path to nothing."""
    path = Path(trace).expanduser().absolute()
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if trace != AGENTX and not (files and files[0].is_file() and files[0].stat().st_size):
        remedy = f'Give "{AGENTX}", a .jsonl trace, or an AgentX .json trace or a folder of them.'
        raise InputError.of("bad-value", f"{trace} holds no trace", remedy, Origin("sweep.trace"))
    return [] if trace == AGENTX else files


def aiperf_arguments(
    sweep: Sweep, concurrency: int, target: Target, tokenizer: str, context: int | None, out: Path
) -> list[str]:
    path = Path(str(sweep.trace)).expanduser().absolute()
    words = [
        *("profile", f"--url={target.url}", f"--model={target.model}", f"--tokenizer={tokenizer}"),
        *("--endpoint-type=chat", "--streaming", "--use-server-token-count"),
        *("--extra-inputs=ignore_eos:true", f"--random-seed={_SEED + sweep.seed}"),
        *(f"--concurrency={concurrency}", f"--benchmark-duration={sweep.duration:g}"),
        *("--ui-type=none", "--no-gpu-telemetry", "--no-server-metrics", f"--artifact-dir={out}"),
        *([f"--api-key={target.api_key}"] if target.api_key else []),
    ]
    if sweep.trace != AGENTX and not (path.is_dir() or path.suffix == ".json"):
        # A closed loop of sessions, even if the trace has the times of arrival.
        return [*words, f"--input-file={path}", "--no-fixed-schedule", *sweep.aiperf_args]
    local = (f"--input-file={path}", "--custom-dataset-type=weka_trace")
    words += [*_SCENARIO, *(_CORPUS if sweep.trace == AGENTX else local)]
    words += [f"--max-context-length={context}"] if context else []
    words += ["--unsafe-override"] if sweep.duration < CANONICAL_SECONDS else []
    return [*words, *sweep.aiperf_args]


def read_records(lines: Iterable[bytes], target: Target, concurrency: int) -> Measurement:
    """Leaves out the warm-up, what the end of the run cut off, and an unfinished last line."""
    measurement = Measurement(Batch(target, b"", "", "", [], concurrency), [])
    examples: dict[str, str] = {}
    for line in (line for line in lines if line.endswith(b"\n") and line.strip()):
        record = msgspec.json.decode(line, type=_Record)
        if record.metadata.benchmark_phase != "profiling" or record.metadata.was_cancelled:
            continue
        sent, ended = record.metadata.request_start_ns / 1e9, record.metadata.request_end_ns / 1e9
        tokens = int(record.get("input_sequence_length")), int(record.get("output_sequence_length"))
        first, last = (
            sent + record.get(k) / 1000 for k in ("time_to_first_token", "request_latency")
        )
        failure = "error" if record.error else "" if tokens[1] else "no tokens"
        if failure:
            examples.setdefault(failure, str((record.error or {}).get("message", ""))[:300])
        else:
            gaps = (ms / 1000 for ms in record.get("inter_chunk_latency", ()))
            measurement.gaps.add(array("f", gaps).tobytes())
        measurement.batch.requests.append(Request(0, 0, *tokens))
        measurement.outcomes.append(Outcome(sent, first, last, ended, *tokens, failure))
    measurement.reports.append(Report(measurement.outcomes, examples, False, 0, 0, 1, 0, 0))
    return measurement


def replay_facts(sweep: Sweep, figures: dict[str, Any], gpus: int) -> dict[str, Any]:
    """What a replayed point has beyond the usual keys. It has no fixed lengths."""
    digest = hashlib.sha256()
    for path in trace_files(str(sweep.trace)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return {
        "isl": 0,
        "osl": 0,
        "client": None,  # aiperf does not report its own lag
        "trace": Path(str(sweep.trace)).name,
        "trace_digest": AGENTX if sweep.trace == AGENTX else digest.hexdigest()[:16],
        "canonical": not why_not_canonical(sweep),
        "tput_per_gpu": figures["total_token_throughput"] / gpus if gpus else None,
        "p90_interactivity": 1000 / figures["p90_tpot_ms"] if figures["p90_tpot_ms"] else None,
        "definitions": DEFINITIONS,
    }


def why_not_canonical(sweep: Sweep) -> str:
    reasons = [f"it ran for {sweep.duration:g} s, and not {CANONICAL_SECONDS} or more"]
    reasons *= sweep.duration < CANONICAL_SECONDS
    reasons += ["the trace is not AgentX's own"] * (sweep.trace != AGENTX)
    return f"non-canonical: {', and '.join(reasons)}" if reasons else ""
