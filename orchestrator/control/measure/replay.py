"""Has aiperf replay a trace for one point."""

import itertools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from orchestrator.bench.generator import Measurement
from orchestrator.bench.messages import Target
from orchestrator.bench.replay import (
    RECORDS,
    aiperf_arguments,
    plain_copy,
    read_records,
    trace_files,
)
from orchestrator.bench.vocabulary import Vocabulary
from orchestrator.config.sweep import Sweep
from orchestrator.control.deploy.diagnosis import quoted
from orchestrator.control.deploy.watch import log_lines
from orchestrator.control.measure.outside import find_program, run_outside
from orchestrator.control.measure.subject import Subject
from orchestrator.diagnostics import InputError, Origin, RunError
from orchestrator.plan.secrets import hidden_from_ps, mask
from orchestrator.store.runs import RunFolder

# The corpus takes minutes to download and to tokenize.
_PATIENCE = ("AIPERF_DATASET_CONFIGURATION_TIMEOUT", "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT")
_STARTED = b"rofiling) started"  # of the phase that is measured
_KEPT = (RECORDS, "profile_export_aiperf.json", "console.log")


def refuse_unfit_replay(sweep: Sweep) -> None:
    trace_files(str(sweep.trace))
    for key in ("request_rate", "num_prompts", "client_host"):
        if getattr(sweep, key):
            message, remedy = "does not go with a trace", "Remove it. The duration ends a replay."
            raise InputError.of("bad-value", message, remedy, Origin(f"sweep.{key}"))


def aiperf_command() -> list[str]:
    return find_program("aiperf", "aiperf>=0.13,<0.14")


def replay(
    subject: Subject,
    sweep: Sweep,
    concurrency: int,
    vocabulary: Vocabulary,
    folder: RunFolder,
    carry_on: Callable[[float], bool],
) -> Measurement:
    """`carry_on` gets the seconds since the first answer, or 0. aiperf's files go to `folder`."""
    if subject.nearest_host:
        message = f"aiperf runs on this machine, which cannot reach {subject.url}"
        raise RunError.of("unreachable", message, f"Run orch on {subject.nearest_host}.")
    target, context = (
        Target(subject.url, subject.model, subject.api_key),
        subject.plan.context_length if subject.plan else None,
    )
    secrets = folder.secrets | ({subject.api_key} if subject.api_key else set())
    with tempfile.TemporaryDirectory(prefix="orch-aiperf-") as name:
        work, began = Path(name), 0.0
        tokenizer = _written(vocabulary, work / "tokenizer")
        (work / "trace").mkdir()
        copied = sweep.model_copy(update={"trace": plain_copy(str(sweep.trace), work / "trace")})
        words = aiperf_arguments(copied, concurrency, target, tokenizer, context, work)
        command, env = hidden_from_ps([*aiperf_command(), *words], secrets)

        def is_wanted() -> bool:
            nonlocal began
            if not began and _STARTED in (work / "console.log").read_bytes():
                began = time.monotonic()
            return carry_on(began and time.monotonic() - began)

        with (work / "console.log").open("wb") as log:
            status = run_outside(command, env | dict.fromkeys(_PATIENCE, "1800"), log, is_wanted)
        kept = folder.unused(f"aiperf-conc{concurrency}").name
        for path in filter(Path.exists, map(work.joinpath, _KEPT)):
            folder.write(f"{kept}/{path.name}", path.read_bytes())
        (work / RECORDS).touch()
        try:
            with (work / RECORDS).open("rb") as lines:
                measurement = read_records(lines, target, concurrency)
        except msgspec.DecodeError as error:
            message = f"aiperf's records were not understood: {error}"
            raise RunError.of("aiperf", message, "Use aiperf 0.13.") from None
        has_failures = any(outcome.failure for outcome in measurement.outcomes)
        if ((status and not has_failures) or not measurement.outcomes) and carry_on(0):
            said = log_lines(
                mask((work / "console.log").read_bytes(), secrets).decode(errors="replace")
            )
            remedy = (
                f"{quoted(said[-12:])}\nAll that it printed is in {folder.path / kept}. "
                "Its own options go in sweep.aiperf_args."
            )
            raise RunError.of(
                "aiperf", f"aiperf measured nothing whole, and exited {status}", remedy
            )
    return measurement


def _written(vocabulary: Vocabulary, folder: Path) -> str:
    """The tokenizer as a folder, since it may have come from a node."""
    words = dict(zip(vocabulary.words, itertools.count(), strict=False))
    model = {"type": "WordLevel", "vocab": words, "unk_token": vocabulary.words[0]}
    simulated = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    folder.mkdir()
    definition = vocabulary.definition or json.dumps(simulated | {"model": model}).encode()
    (folder / "tokenizer.json").write_bytes(definition)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return str(folder)
