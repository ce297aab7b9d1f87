"""Trace replay: aiperf's command, and its records as a measurement like any other."""

import contextlib
import hashlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.bench.load.clumps import classify_start, count_chunks_with_first
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.load.messages import Batch, FirstChunks, Outcome, Report, Request
from orchestrator.bench.load.stream import length_failure
from orchestrator.results import Point
from orchestrator.results.schema.point import REPLAY_DEFINITIONS
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.filesystem import open_text
from orchestrator.spec.schema.sweep import AGENTX, Sweep
from orchestrator.spec.target import Target

CANONICAL_SECONDS = 900
RECORDS = "profile_export.jsonl"

# As InferenceX runs it.
_SCENARIO = (
    "--scenario=inferencex-agentx-mvp",
    "--trajectory-start-min-ratio=0.25",
    "--trajectory-start-max-ratio=0.75",
    "--warmup-grace-period=1800",
)
_CORPUS = ("--public-dataset=semianalysis_cc_traces_weka_062126", "--num-dataset-entries=393")
_OF_THE_FORK = ("--warmup-requests-per-lane", "--trace-idle-gap-cap-seconds")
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

    @property
    def asked_tokens(self) -> int:
        """The request's max_tokens, or 0. aiperf exports only how far the answer was from it."""
        percent_off = self.get("osl_mismatch_diff_pct", None)
        if percent_off is None or percent_off <= -100:
            return 0
        written: float = self.get("output_sequence_length")
        return round(written / (1 + float(percent_off) / 100))

    def outcome(self) -> Outcome:
        sent = self.metadata.request_start_ns / 1e9
        return Outcome(
            sent,
            first=sent + self.get("time_to_first_token") / 1000,
            last=sent + self.get("request_latency") / 1000,
            ended=self.metadata.request_end_ns / 1e9,
            input_tokens=int(self.get("input_sequence_length")),
            output_tokens=int(self.get("output_sequence_length")),
        )


def trace_files(trace: str) -> list[Path]:
    """Raises InputError if it is a path to nothing, or does not begin as JSON."""
    if trace == AGENTX:
        return []
    path = Path(trace).expanduser().absolute()
    files = sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]
    if not (files and all(map(_begins_well, files))):
        remedy = f'Give "{AGENTX}", a .jsonl trace, or an AgentX .json trace or a folder of them.'
        raise InputError.of("bad-value", f"{trace} holds no trace", remedy, Origin("sweep.trace"))
    return files


def _begins_well(path: Path) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        if path.is_file():
            with open_text(path, "surrogateescape") as file:
                head = file.read(4096).lstrip()
            return head.startswith(("{", "[")) if path.suffix in (".json", ".jsonl") else bool(head)
    return False


def _plain_bytes(path: Path) -> Iterator[bytes]:
    """Gives the file as UTF-8, with no BOM and no carriage returns."""
    with open_text(path, "surrogateescape") as file:
        while text := file.read(1 << 20):
            yield text.encode(errors="surrogateescape")


def trace_digest(trace: str) -> str:
    """Return a short hash of the trace's text, by which two replays of it are known."""
    if trace == AGENTX:
        return AGENTX
    digest = hashlib.sha256()
    for path in trace_files(trace):
        for piece in _plain_bytes(path):
            digest.update(piece)
    return digest.hexdigest()[:16]


def plain_copy(trace: str, folder: Path) -> str:
    """Copies the trace into that folder as plain UTF-8, which is all that aiperf reads."""
    if trace == AGENTX:
        return trace
    for path in trace_files(trace):
        with (folder / path.name).open("wb") as copy:
            copy.writelines(_plain_bytes(path))
    return str(folder if Path(trace).expanduser().is_dir() else folder / path.name)


def aiperf_arguments(
    sweep: Sweep, concurrency: int, target: Target, tokenizer: str, context: int | None, out: Path
) -> list[str]:
    path = Path(str(sweep.trace)).expanduser().absolute()
    words = [
        *("profile", *(f"--url={url}" for url in target.urls)),
        *(f"--model={target.model}", f"--tokenizer={tokenizer}"),
        *("--endpoint-type=chat", "--streaming", "--use-server-token-count"),
        # Every engine knows max_tokens. Some ignore max_completion_tokens, aiperf's default.
        "--use-legacy-max-tokens",
        *(f"--extra-inputs={name}:{value}" for name, value in target.chat_fields.items()),
        *("--extra-inputs=ignore_eos:true", f"--random-seed={_SEED + sweep.seed}"),
        *(f"--concurrency={concurrency}", f"--benchmark-duration={sweep.duration:g}"),
        *("--ui-type=none", "--no-gpu-telemetry", "--no-server-metrics", f"--artifact-dir={out}"),
        *([f"--api-key={target.api_key}"] if target.api_key else []),
    ]
    # On a reused connection, a router holds aiperf's first chunk for a delayed acknowledgement.
    if not any(word.startswith("--connection-reuse-strategy") for word in sweep.aiperf_args):
        words.append("--connection-reuse-strategy=never")
    if sweep.trace != AGENTX and not (path.is_dir() or path.suffix == ".json"):
        # A closed loop of sessions, even if the trace has the times of arrival.
        words += [f"--input-file={path}", "--no-fixed-schedule"]
        # Sessions are used again, within a point and by the next, and must not find a warm cache.
        if not any(word.startswith("--cache-bust") for word in sweep.aiperf_args):
            words.append("--cache-bust=first_turn_prefix")
        return [*words, *sweep.aiperf_args]
    local = (f"--input-file={path}", "--custom-dataset-type=weka_trace")
    words += [*_SCENARIO, *(_CORPUS if sweep.trace == AGENTX else local)]
    words += [f"--max-context-length={context}"] if context else []
    words += ["--unsafe-override"] if sweep.duration < CANONICAL_SECONDS else []
    return [*words, *sweep.aiperf_args]


def read_records(lines: Iterable[bytes], target: Target, concurrency: int) -> Measurement:
    """Read aiperf's records. An answer that is not as long as was asked for is a failure.

    The warm-up, what the end of the run cut off, and an unfinished last line are left out. A
    request's `output_tokens` is 0 if its record does not show what it asked for.
    """
    measurement = Measurement(Batch(target, b"", "", "", [], concurrency), [])
    examples: dict[str, str] = {}
    for line in (line for line in lines if line.endswith(b"\n") and line.strip()):
        record = msgspec.json.decode(line, type=_Record)
        if record.metadata.benchmark_phase != "profiling" or record.metadata.was_cancelled:
            continue
        outcome, asked_tokens = record.outcome(), record.asked_tokens
        if record.error or not outcome.output_tokens:
            outcome.failure = "error" if record.error else "no tokens"
            examples.setdefault(outcome.failure, str((record.error or {}).get("message", ""))[:300])
        elif asked_tokens and (failure := length_failure(outcome.output_tokens, asked_tokens)):
            outcome.failure, detail = failure
            examples.setdefault(outcome.failure, detail)
        else:
            gaps = array("f", (ms / 1000 for ms in record.get("inter_chunk_latency", ())))
            measurement.gaps.add(gaps.tobytes())
            outcome.start = classify_start(
                outcome.first - outcome.sent, gaps, outcome.output_tokens
            )
            outcome.opening = FirstChunks(len(gaps), count_chunks_with_first(gaps))
            outcome.cached_tokens = record.get("usage_prompt_cache_read_tokens", None)
        measurement.batch.requests.append(Request(0, 0, outcome.input_tokens, asked_tokens))
        measurement.outcomes.append(outcome)
    measurement.reports.append(Report(measurement.outcomes, examples, False, 0, 0, 1, 0, 0))
    return measurement


def as_replayed(point: Point, sweep: Sweep) -> Point:
    """The point with a replay's own keys, and without fixed lengths."""
    point = msgspec.structs.replace(point, trace=Path(str(sweep.trace)).name)
    return msgspec.structs.replace(
        point,
        resent=None,
        mean_extra_input=None,
        isl=0,
        osl=0,
        client=None,
        trace_digest=trace_digest(str(sweep.trace)),
        canonical=not why_not_canonical(sweep),
        tput_per_gpu=point.figure("tput_per_gpu"),
        p90_interactivity=point.interactivity,
        definitions=REPLAY_DEFINITIONS,
    )


def why_not_canonical(sweep: Sweep) -> str:
    reasons = []
    if sweep.duration < CANONICAL_SECONDS:
        reasons.append(f"it ran for {sweep.duration:g} s, and not {CANONICAL_SECONDS} or more")
    if sweep.trace != AGENTX:
        reasons.append("the trace is not AgentX's own")
    elif not all(any(word.startswith(x) for word in sweep.aiperf_args) for x in _OF_THE_FORK):
        reasons.append("InferenceX's fork of aiperf also warms each lane and caps idle gaps")
    return f"non-canonical: {', and '.join(reasons)}" if reasons else ""
