"""Multi-turn sessions from a trace, which aiperf replays."""

import itertools
import json
import tempfile
import time
from pathlib import Path

import msgspec

from orchestrator.adapters.containers.hiding import hide_secret_arguments
from orchestrator.adapters.failures.log import plain_lines, quote_lines
from orchestrator.bench.attempt import Attempt
from orchestrator.bench.first_tokens import set_first_tokens, tokens_in_first_chunk
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers import Observer, Stage
from orchestrator.bench.observers.cache import CacheFlush
from orchestrator.bench.programs import find_program, run_tethered
from orchestrator.bench.tokenization.vocabulary import TemplateUse, Vocabulary
from orchestrator.bench.workloads.aiperf import (
    RECORDS,
    aiperf_arguments,
    as_replayed,
    plain_copy,
    read_records,
    trace_files,
    why_not_canonical,
)
from orchestrator.bench.workloads.base import Workload
from orchestrator.progress.events import Progress
from orchestrator.results import Point, Reason
from orchestrator.results.store.files import write_file
from orchestrator.spec.diagnostics import InputError, Origin, RunError
from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.secrets import mask, secrets_in_sweep
from orchestrator.spec.schema.sweep import AGENTX, Sweep
from orchestrator.spec.secrets.recognition import distinctive_secrets

# The corpus takes minutes to download and to tokenize.
_PATIENCE = ("AIPERF_DATASET_CONFIGURATION_TIMEOUT", "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT")
_STARTED = b"rofiling) started"  # of the phase that is measured
_CONSOLE = "console.log"
_KEPT = (RECORDS, "profile_export_aiperf.json", _CONSOLE)
_ERRORS = ("error", "no tokens")  # aiperf too counts these as failures, and may exit 1 for them.
_PROBE_WORDS, _PROBE_TOKENS = 32, 128
_LONGEST_SPECULATIVE_STEP = 8  # tokens


class Replay(Workload):
    observers = (CacheFlush,)

    @property
    def template_use(self) -> TemplateUse:
        return "never"

    def refuse_unfit(self, plan: Plan | None, *, here: bool) -> None:
        trace_files(str(self.sweep.trace))
        for key in ("request_rate", "num_prompts", "client_host", "dataset", "shared_prefix"):
            if getattr(self.sweep, key):
                message, remedy = (
                    "does not go with a trace",
                    "Remove it. The duration ends a replay.",
                )
                raise InputError.of("bad-value", message, remedy, Origin(f"sweep.{key}"))
        if here:
            _aiperf_command()

    def run(self, attempt: Attempt, observer: Observer) -> Measurement:
        """aiperf's own files go to the run's folder."""
        attempt.server.require_reachable("aiperf")
        if why := why_not_canonical(self.sweep):
            attempt.notes.append(Reason("note", "non-canonical", why))
        in_first_chunk = _tokens_in_a_first_chunk(attempt)
        observer.begin(Stage(is_measured=True))
        secrets, kept = (
            [*attempt.server.secrets, *secrets_in_sweep(self.sweep)],
            attempt.folder.unused_path(f"aiperf-conc{attempt.concurrency}"),
        )
        with tempfile.TemporaryDirectory(prefix="orch-aiperf-") as name:
            status = self._run_aiperf(attempt, observer, work := Path(name))
            for path in filter(Path.exists, map(work.joinpath, _KEPT)):
                write_file(kept / path.name, mask(path.read_bytes(), distinctive_secrets(secrets)))
            measurement = _read(work / RECORDS, attempt)
            console = mask((work / _CONSOLE).read_bytes(), secrets).decode(errors="replace")
        has_errors = any(outcome.failure in _ERRORS for outcome in measurement.outcomes)
        if ((status and not has_errors) or not measurement.outcomes) and not attempt.must_stop():
            last = [line for line in plain_lines(console) if line][-12:]
            remedy = (
                f"{quote_lines(last)}\nAll that it printed is in {kept}. "
                "Its own options go in sweep.aiperf_args."
            )
            message = f"aiperf measured nothing whole, and exited {status}"
            raise RunError.of("aiperf", message, remedy)
        if not attempt.server.simulated:
            for outcome in measurement.outcomes:
                set_first_tokens(outcome, in_first_chunk)
        attempt.notes += _judge_unlimited(measurement)
        return measurement

    def described(self, point: Point) -> Point:
        return as_replayed(point, self.sweep)

    def _run_aiperf(self, attempt: Attempt, observer: Observer, work: Path) -> int:
        sweep, server, began = self.sweep, attempt.server, 0.0
        tokenizer, offline = _tokenizer_for_aiperf(attempt.vocabulary, sweep, work / "hub")
        (work / "trace").mkdir()
        copied = sweep.model_copy(update={"trace": plain_copy(str(sweep.trace), work / "trace")})
        context = server.plan.context_length if server.plan else None
        words = aiperf_arguments(
            copied, attempt.concurrency, attempt.target, tokenizer, context, work
        )
        command, env = hide_secret_arguments([*_aiperf_command(), *words], server.secrets)

        def carry_on() -> bool:
            nonlocal began
            if not began and _STARTED in (work / _CONSOLE).read_bytes():
                began = time.monotonic()
            seconds = min(time.monotonic() - began, sweep.duration) if began else 0
            if began and seconds < sweep.duration:
                observer.tick(0, seconds)  # aiperf does not say how many requests have finished
            step = (
                f"concurrency {attempt.concurrency}, {'seconds' if began else 'preparing aiperf'}"
            )
            attempt.show(Progress(step, int(seconds), int(sweep.duration)))
            return not attempt.must_stop()

        with (work / _CONSOLE).open("wb") as log:
            env |= offline | dict.fromkeys(_PATIENCE, "1800")
            return run_tethered(command, env, log, carry_on)


def _tokens_in_a_first_chunk(attempt: Attempt) -> int:
    """Send one request to see whether the server bundles tokens. aiperf's records have no text."""
    if attempt.server.simulated or attempt.must_stop():
        return 1
    attempt.show(Progress("checking how the server streams"))
    outcome = attempt.probe(_PROBE_WORDS, _PROBE_TOKENS)[1]
    tokens = tokens_in_first_chunk(outcome, attempt.vocabulary)
    # The tokens of a speculative step vary, so one request says nothing of the others.
    return tokens if tokens > _LONGEST_SPECULATIVE_STEP else 1


def _judge_unlimited(measurement: Measurement) -> list[Reason]:
    """Doubt a replay that left the length of answers open. Under ignore_eos they run on and on."""
    answers = zip(measurement.batch.requests, measurement.outcomes, strict=True)
    count = sum(not (request.output_tokens or outcome.failure) for request, outcome in answers)
    if not count:
        return []
    text = (
        f"{count} requests asked for no length, so the server's own limit decided it: "
        "give every row of the trace an output_length"
    )
    return [Reason("unverified", "no-length", text)]


def _aiperf_command() -> list[str]:
    return find_program("aiperf", "aiperf>=0.13,<0.14")


def _read(records: Path, attempt: Attempt) -> Measurement:
    records.touch()
    try:
        with records.open("rb") as lines:
            return read_records(lines, attempt.target, attempt.concurrency)
    except msgspec.DecodeError as error:
        message = f"aiperf's records were not understood: {error}"
        raise RunError.of("aiperf", message, "Use aiperf 0.13.") from None


def _tokenizer_for_aiperf(
    vocabulary: Vocabulary, sweep: Sweep, cache: Path
) -> tuple[str, dict[str, str]]:
    """Gives the tokenizer's name, and the variables with which aiperf finds it.

    From ten prompts up, aiperf's workers look only in the hub's cache, so it gets one of its own.
    """
    repository, commit = cache / "models--orch--tokenizer", "0" * 40
    _write_tokenizer(vocabulary, folder := repository / "snapshots" / commit)
    if sweep.trace == AGENTX:  # it downloads its corpus, and hands its workers the tokenizer
        return str(folder), {}
    write_file(repository / "refs" / "main", commit.encode())
    return "orch/tokenizer", {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def _write_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    """Writes the tokenizer to a folder, since it may have come from a node."""
    words = dict(zip(vocabulary.words, itertools.count(), strict=False))
    model = {"type": "WordLevel", "vocab": words, "unk_token": vocabulary.words[0]}
    simulated = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    folder.mkdir(parents=True)
    definition = vocabulary.definition or json.dumps(simulated | {"model": model}).encode()
    (folder / "tokenizer.json").write_bytes(definition)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
