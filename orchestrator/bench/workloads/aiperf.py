"""What orch knows of aiperf: the trace files that it reads, its options, and its records."""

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
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.filesystem import open_text
from orchestrator.spec.schema.sweep import AGENTX, Sweep
from orchestrator.spec.target import Target

CANONICAL_SECONDS = 900  # InferenceX's AgentX benchmark runs for at least this long.
RECORDS_FILE = "profile_export.jsonl"

# InferenceX runs its AgentX benchmark with these options.
_AGENTX_SCENARIO = (
    "--scenario=inferencex-agentx-mvp",
    "--trajectory-start-min-ratio=0.25",
    "--trajectory-start-max-ratio=0.75",
    "--warmup-grace-period=1800",
)
_AGENTX_CORPUS = (
    "--public-dataset=semianalysis_cc_traces_weka_062126",
    "--num-dataset-entries=393",
)
# InferenceX also passes these, which only its own fork of aiperf has.
_FORK_OPTIONS = ("--warmup-requests-per-lane", "--trace-idle-gap-cap-seconds")
_BASE_SEED = 42


# ---- Trace files


def trace_files(trace: str) -> list[Path]:
    """Return the files of the recorded sessions to replay, given the path of a file or a folder.

    Return [] for "agentx", a public trace that aiperf downloads itself. Raise InputError if the
    path does not exist, or a file does not look like a trace.
    """
    if trace == AGENTX:
        return []
    path = Path(trace).expanduser().absolute()
    files = sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]
    if not (files and all(map(_looks_like_a_trace, files))):
        remedy = f'Give "{AGENTX}", a .jsonl trace, or an AgentX .json trace or a folder of them.'
        raise InputError.of("bad-value", f"{trace} holds no trace", remedy, Origin("sweep.trace"))
    return files


def trace_digest(trace: str) -> str:
    """Return a short hash of a trace's text, which shows whether two replays had the same one."""
    if trace == AGENTX:
        return AGENTX
    digest = hashlib.sha256()
    for path in trace_files(trace):
        for chunk in _read_as_utf8(path):
            digest.update(chunk)
    return digest.hexdigest()[:16]


def copy_as_utf8(trace: str, folder: Path) -> str:
    """Copy a trace into the folder as plain UTF-8, as aiperf needs it. Return the copy's path."""
    if trace == AGENTX:
        return trace
    files = trace_files(trace)
    for path in files:
        with (folder / path.name).open("wb") as copy:
            copy.writelines(_read_as_utf8(path))
    return str(folder if Path(trace).expanduser().is_dir() else folder / files[0].name)


def _looks_like_a_trace(path: Path) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        if path.is_file():
            with open_text(path, "surrogateescape") as file:
                head = file.read(4096).lstrip()
            return head.startswith(("{", "[")) if path.suffix in (".json", ".jsonl") else bool(head)
    return False


def _read_as_utf8(path: Path) -> Iterator[bytes]:
    """Yield a text file in chunks of UTF-8, with no byte order mark and no carriage returns."""
    with open_text(path, "surrogateescape") as file:
        while text := file.read(1 << 20):
            yield text.encode(errors="surrogateescape")


# ---- Options


def aiperf_arguments(
    sweep: Sweep,
    concurrency: int,
    target: Target,
    tokenizer: str,
    context_length: int | None,
    out: Path,
) -> list[str]:
    """Return the arguments with which aiperf replays the sweep's trace and writes to `out`."""
    arguments = [
        "profile",
        *(f"--url={url}" for url in target.urls),
        f"--model={target.model}",
        f"--tokenizer={tokenizer}",
        "--endpoint-type=chat",
        "--streaming",
        "--use-server-token-count",
        # Every engine knows max_tokens. Some ignore max_completion_tokens, aiperf's default.
        "--use-legacy-max-tokens",
        *(f"--extra-inputs={name}:{value}" for name, value in target.chat_fields.items()),
        "--extra-inputs=ignore_eos:true",
        f"--random-seed={_BASE_SEED + sweep.seed}",
        f"--concurrency={concurrency}",
        f"--benchmark-duration={sweep.duration:g}",
        "--ui-type=none",
        "--no-gpu-telemetry",
        "--no-server-metrics",
        f"--artifact-dir={out}",
    ]
    if target.api_key:
        arguments.append(f"--api-key={target.api_key}")
    # On a reused connection, a router holds aiperf's first chunk for a delayed acknowledgement.
    if not _user_passes(sweep, "--connection-reuse-strategy"):
        arguments.append("--connection-reuse-strategy=never")
    return [*arguments, *_trace_arguments(sweep, context_length), *sweep.aiperf_args]


def _trace_arguments(sweep: Sweep, context_length: int | None) -> list[str]:
    """Return the aiperf arguments that say which recorded sessions to replay, and how."""
    path = Path(str(sweep.trace)).expanduser().absolute()
    if sweep.trace == AGENTX:
        arguments = [*_AGENTX_SCENARIO, *_AGENTX_CORPUS]
    elif path.is_dir() or path.suffix == ".json":
        arguments = [*_AGENTX_SCENARIO, f"--input-file={path}", "--custom-dataset-type=weka_trace"]
    else:
        # The sessions go in a closed loop, even if the trace has their times of arrival.
        arguments = [f"--input-file={path}", "--no-fixed-schedule"]
        # Sessions are used again, within a point and by the next, and must not find a warm cache.
        if not _user_passes(sweep, "--cache-bust"):
            arguments.append("--cache-bust=first_turn_prefix")
        return arguments
    if context_length:
        arguments.append(f"--max-context-length={context_length}")
    if sweep.duration < CANONICAL_SECONDS:
        arguments.append("--unsafe-override")
    return arguments


def why_not_canonical(sweep: Sweep) -> str:
    """Return how a replay differs from InferenceX's AgentX benchmark, or "" if it does not."""
    differences = []
    if sweep.duration < CANONICAL_SECONDS:
        differences.append(f"it ran for {sweep.duration:g} s, and not {CANONICAL_SECONDS} or more")
    if sweep.trace != AGENTX:
        differences.append("the trace is not AgentX's own")
    elif not all(_user_passes(sweep, option) for option in _FORK_OPTIONS):
        differences.append("InferenceX's fork of aiperf also warms each lane and caps idle gaps")
    return (
        "the replay is non-canonical (not comparable with InferenceX's AgentX figures): "
        f"{', and '.join(differences)}"
        if differences
        else ""
    )


def _user_passes(sweep: Sweep, option: str) -> bool:
    return any(argument.startswith(option) for argument in sweep.aiperf_args)


# ---- Records


class _Metadata(msgspec.Struct):
    request_start_ns: int
    request_end_ns: int
    benchmark_phase: str = "profiling"
    was_cancelled: bool = False


class _Metric(msgspec.Struct):
    value: Any


class _Record(msgspec.Struct):
    """One line of aiperf's records file, which describes one request."""

    metadata: _Metadata
    metrics: dict[str, _Metric] = {}
    error: dict[str, Any] | None = None

    def metric(self, name: str, default: Any = 0) -> Any:
        return self.metrics[name].value if name in self.metrics else default

    @property
    def requested_tokens(self) -> int:
        """The request's max_tokens, or 0 if unknown.

        aiperf exports only how far the answer's length was from it, in percent.
        """
        percent_off = self.metric("osl_mismatch_diff_pct", None)
        if percent_off is None or percent_off <= -100:
            return 0
        output_tokens: float = self.metric("output_sequence_length")
        return round(output_tokens / (1 + float(percent_off) / 100))

    def outcome(self) -> Outcome:
        sent = self.metadata.request_start_ns / 1e9
        return Outcome(
            sent,
            first=sent + self.metric("time_to_first_token") / 1000,
            last=sent + self.metric("request_latency") / 1000,
            ended=self.metadata.request_end_ns / 1e9,
            input_tokens=int(self.metric("input_sequence_length")),
            output_tokens=int(self.metric("output_sequence_length")),
        )

    def failure(self) -> tuple[str, str] | None:
        """Return the cause of the request's failure and a message, or None if it succeeded."""
        output_tokens = int(self.metric("output_sequence_length"))
        if self.error:
            return "error", str(self.error.get("message", ""))[:300]
        if not output_tokens:
            return "no tokens", ""
        if self.requested_tokens:
            return length_failure(output_tokens, self.requested_tokens)
        return None


def read_records(lines: Iterable[bytes], target: Target, concurrency: int) -> Measurement:
    """Turn aiperf's records into a measurement like that of orch's own load generator.

    An answer of another length than was asked for is a failure. The warm-up, the requests that the
    end of the run cut off, and an unfinished last line are left out. A request's `output_tokens` is
    0 if its record does not show what it asked for.
    """
    measurement = Measurement(Batch(target, b"", "", "", [], concurrency), [])
    examples: dict[str, str] = {}
    for line in lines:
        if not (line.endswith(b"\n") and line.strip()):
            continue
        record = msgspec.json.decode(line, type=_Record)
        if record.metadata.benchmark_phase != "profiling" or record.metadata.was_cancelled:
            continue
        outcome = record.outcome()
        if failure := record.failure():
            outcome.failure, message = failure
            examples.setdefault(outcome.failure, message)
        else:
            gaps = array("f", (ms / 1000 for ms in record.metric("inter_chunk_latency", ())))
            ttft = outcome.first - outcome.sent
            measurement.gaps.add(gaps.tobytes())
            outcome.start = classify_start(ttft, gaps, outcome.output_tokens)
            outcome.opening = FirstChunks(len(gaps), count_chunks_with_first(gaps))
            outcome.cached_tokens = record.metric("usage_prompt_cache_read_tokens", None)
        request = Request(0, 0, outcome.input_tokens, record.requested_tokens)
        measurement.batch.requests.append(request)
        measurement.outcomes.append(outcome)
    # aiperf's times are Unix times already, and it reports neither its CPU use nor its lag.
    report = Report(
        measurement.outcomes,
        examples,
        simulated=False,
        to_unix=0,
        cpu_seconds=0,
        seconds=1,
        mean_lag=0,
        max_lag=0,
    )
    measurement.reports.append(report)
    return measurement
