"""One row of a search space, as workers and concurrencies."""

import re
from collections.abc import Iterator
from typing import Any

from orchestrator.importers.inferencex.master import Row, Workers
from orchestrator.importers.inferencex.scripts import NEWER, OLDER
from orchestrator.importers.source import Imported, inexpressible, shell_words
from orchestrator.spec.diagnostics import InputError, Origin, nearest
from orchestrator.spec.schema.values import parse_count

_LAYOUTS = {(False, False): "TP", (False, True): "TEP", (True, False): "DTP", (True, True): "DEP"}

# A row's settings are exported to the scripts, and these change what they launch or measure.
_ALWAYS_OBEYED = (
    r"(PREFILL|DECODE)_(TP|EP|DP_ATTN|NUM_WORKERS)|MODEL|IMAGE|FRAMEWORK|ISL|OSL|CONC_LIST"
    r"|RANDOM_RANGE_RATIO|BENCH_NUM_PROMPTS_MULTIPLIER|RUN_EVAL|EVAL_ONLY"
)
_OBEYED = {
    OLDER: _ALWAYS_OBEYED,
    NEWER: rf"{_ALWAYS_OBEYED}|(HICACHE|MC)_\w+|KV_OFFLOAD(ING|_BACKEND)|IS_AGENTIC|DURATION"
    r"|ENABLE_METRICS|PREFILL_ROUTER_POLICY|EXTRA_DOCKER_MOUNTS"
    r"|MORI_IO_(QP_MAX_SEND_WR|SQ_BACKOFF_TIMEOUT_US)",
}


def groups_of(row: Row, commit: str, where: Origin, made: Imported) -> dict[str, dict[str, Any]]:
    # Its workflow exports both roles' settings for the whole job, in one command.
    text = re.sub(r"\s*=\s*", "=", " ".join([*row.prefill.settings, *row.decode.settings]))
    settings = dict(word.partition("=")[::2] for word in shell_words(text, where))

    def count(name: str, default: int | None, least: int) -> int:
        if (number := parse_count(text := settings.pop(name, default))) is None or number < least:
            message = f"{name} is {text or 'missing'}"
            raise InputError.of("bad-value", message, "Give it under additional-settings.", where)
        return number

    groups = {
        role: _group(role, workers, count(f"{role.upper()}_NODES", None, 1), where, made)
        for role, workers in (("prefill", row.prefill), ("decode", row.decode))
    }
    if mtp := count("DECODE_MTP_SIZE", 0, 0):
        for role in ("decode",) if commit == OLDER else groups:
            groups[role]["mtp"] = mtp
    if bool(mtp) != (row.speculation != "none"):
        message = f"spec-decoding is {row.speculation}, and DECODE_MTP_SIZE is {mtp}"
        made.mended(message, "The size is used, as in its scripts.", where)
    if settings.pop("CLIENT_IMAGE", None):
        made.not_needed("the setting CLIENT_IMAGE", "orch makes the load itself.")
    for name, value in settings.items():
        if re.fullmatch(_OBEYED[commit], name):
            what = f"the setting {name}={value}, which changes what its scripts do"
            remedy = "Import a copy without it, and add what it means to the result."
            raise inexpressible(what, remedy, where)
        near = nearest(name, ("PREFILL_NODES", "DECODE_NODES", "DECODE_MTP_SIZE"), cutoff=0.85)
        why = f"Did you mean {near}?" if near else "If the engine should read it, add it to env."
        made.left_out(f"the setting {name}", why, where)
    return groups


def _group(
    role: str, workers: Workers, nodes: int, where: Origin, made: Imported
) -> dict[str, Any]:
    for key, size in (("pp", workers.pp), ("dcp-size", workers.dcp), ("pcp-size", workers.pcp)):
        if size > 1:
            remedy = "Its scripts would launch SGLang without it, under a wrong label. Remove it."
            raise inexpressible(f"{role}'s {key} of {size}", remedy, where)
    if not workers.count:
        raise InputError.of("bad-value", f"{role}'s num-worker is 0", "Give 1 or more.", where)
    total = nodes * workers.tp
    gpus = max(total // workers.count, 1)
    if total % workers.count:
        message = f"{role}'s NODES x tp is {total}, which {workers.count} workers do not divide"
        made.mended(message, f"Each gets {gpus} GPUs, as in its scripts.", where)
    if workers.ep not in (1, workers.tp, gpus):
        message = f"{role}'s ep is {workers.ep}"
        made.mended(message, f"It gets all {gpus}, as in its scripts.", where)
    layout = _LAYOUTS[workers.dp_attention, workers.ep > 1]
    return {"workers": workers.count, "parallel": f"{layout}{gpus}"}


def concurrencies_of(row: Row, where: Origin, made: Imported) -> list[int]:
    if row.listed and (row.start or row.end):
        made.left_out("conc-start and conc-end", "conc-list is used.", where)
    if not (widths := row.listed or list(_doubling(row.start, row.end))):
        raise InputError.of("missing-key", "has no concurrency", "Add conc-list.", where)
    return widths


def note_replay_gaps(made: Imported) -> None:
    made.left_out(
        "the replay's warm-up of each lane, and its cap on idle gaps",
        "They need InferenceX's fork of aiperf, so the load is not the published one.",
    )


def _doubling(start: int | None, end: int | None) -> Iterator[int]:
    while start and end and start < end:
        yield start
        start *= 2
    yield from [end] if start and end else []
