"""Where each GPU's memory goes, for a reader and for a script."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from orchestrator.api.fit_report import FitReport
from orchestrator.api.types import GroupFit
from orchestrator.cli.output import out, wrapped
from orchestrator.cli.tables import print_table
from orchestrator.spec.plan.fit import Fit

_WIDEST_BAR, _BAR_IN_A_TABLE = 72, 20
_PARTS = {"weights": "blue", "KV cache": "green", "the rest": "dim"}


def fit_document(report: FitReport) -> dict[str, Any]:
    unknown = dict.fromkeys(field.name for field in dataclasses.fields(Fit))
    groups = [
        {key: value for key, value in vars(group).items() if key != "fit"}
        | (vars(group.fit) if group.fit else unknown)
        for group in report.groups
    ]
    return {"groups": groups, "diagnostics": report.diagnostics}


def print_fit(groups: Sequence[GroupFit]) -> None:
    known = [(group, group.fit) for group in groups if group.fit]
    for group in {(g.model, g.engine, g.gpu): g for g, _ in known}.values():
        place = f" on {group.gpu}" if group.gpu else ""
        out.print(wrapped(f"{group.model} with {group.engine}{place}"), style="bold")
        out.print(wrapped(f"Estimated for {group.architecture}, from {group.source}"), style="dim")
    if len({group.entry for group in groups}) > 1 and known:
        _print_suite(groups)
        return
    for group, fit in known:
        out.print(f"\n{group.role}: {group.workers} x {group.parallel}", style="bold")
        if fit.gpu_memory_gib:
            out.print(Text("  ") + _bar(fit, min(out.width - 2, _WIDEST_BAR)))
        for line in _legend(fit):
            out.print(line)
        for sentence in _capacity(group, fit):
            out.print(wrapped(f"  {sentence}"))


def _marks() -> str:
    return "#=." if out.options.ascii_only else "█▒·"


def _sizes(fit: Fit) -> tuple[float, float | None, float | None]:
    total, cache = fit.gpu_memory_gib, fit.kv_gib
    rest = None if total is None or cache is None else max(total - fit.weights_gib - cache, 0)
    return fit.weights_gib, cache, rest


def _bar(fit: Fit, width: int) -> Text:
    sizes = [size or 0 for size in _sizes(fit)]
    ends = [round(width * end / sum(sizes)) for end in itertools.accumulate(sizes, initial=0)]
    styles = list(_PARTS.values()) if fit.kv_tokens else ["red", "", "dim"]
    cells = (end - start for start, end in itertools.pairwise(ends))
    return Text.assemble(*zip(map(str.__mul__, _marks(), cells), styles, strict=True))


def _legend(fit: Fit) -> Iterator[Text]:
    total, which = fit.gpu_memory_gib, "the default" if fit.is_default_fraction else "a"
    remarks = (
        fit.weights_format + (f", of {total:g} GiB" if total else ""),
        f"{fit.kv_format}, {fit.kv_bytes_per_token:,.0f} bytes a token",
        "as the cache's size is set"
        if _is_set(fit)
        else f"at {which} memory fraction of {fit.memory_fraction}",
    )
    for mark, part, size, remark in zip(_marks(), _PARTS, _sizes(fit), remarks, strict=True):
        if size is not None or part != "the rest":
            amount = "unknown" if size is None else f"{size:.1f} GiB"
            line = wrapped(f"  {mark} {part:8} {amount:>10}  {remark}")
            line.stylize(_PARTS[part], 2, 3)
            yield line


def _capacity(group: GroupFit, fit: Fit) -> Iterator[str]:
    if group.can_work and fit.kv_tokens and fit.kv_tokens_range:
        low, high = map(_rounded, fit.kv_tokens_range)
        ranks = f" on each of {group.dp_ranks} DP ranks" if group.dp_ranks > 1 else ""
        exact = f"{fit.kv_tokens:,} KV tokens{ranks}."
        yield (
            exact
            if _is_set(fit)
            else f"{_rounded(fit.kv_tokens)} KV tokens{ranks} ({low} to {high})."
        )
        limit = f" At most {fit.running_limit:,} may run." if fit.running_limit else ""
        sweep = f" The sweep goes to {group.concurrency:,}." if group.concurrency else ""
        what = "prompts" if group.role == "prefill" else "requests"
        workers = f" in the {group.workers} workers" if group.workers > 1 else ""
        held = f"{fit.requests:,} {what} of {fit.request_tokens:,} tokens on average"
        yield f"{held} fit at once{workers}." + (limit + sweep if group.role != "prefill" else "")
        yield from filter(None, [fit.remark])
    if fit.unmodelled:
        yield f"This is a rough guide, as orch cannot size {', '.join(fit.unmodelled)}."


def _print_suite(groups: Sequence[GroupFit]) -> None:
    legend = " ".join(f"{mark} {part}" for mark, part in zip(_marks(), _PARTS, strict=True))
    headers = ("entry", "role", "layout", "memory", "weights", "KV\ntokens", "requests", "sweep")
    out.print()
    print_table(headers, map(_row, groups), right=range(4, 8))
    remark = "Weights are GiB on a GPU, and tokens are for a DP rank. --entry shows one in full."
    out.print(wrapped(f"{legend}\n{remark}"), style="dim")


def _row(group: GroupFit) -> tuple[object, ...]:
    head = (group.entry, group.role, f"{group.workers}x{group.parallel}")
    if not (fit := group.fit):
        return (*head, Text("unknown", "yellow"), "", "", "", "")
    if not group.can_work:
        return (*head, Text("refused", "bold red"), f"{fit.weights_gib:.1f}", "", "", "")
    return (
        *head,
        _bar(fit, min(out.width // 10, _BAR_IN_A_TABLE)) if fit.gpu_memory_gib else "",
        f"{fit.weights_gib:.1f}",
        "" if fit.kv_tokens is None else _rounded(fit.kv_tokens),
        "" if fit.requests is None else f"{fit.requests:,}",
        group.concurrency or "" if group.role != "prefill" else "",
    )


def _is_set(fit: Fit) -> bool:
    """Tells whether a flag decides the size of the cache, so that it is no estimate."""
    return bool(fit.kv_tokens) and fit.kv_tokens_range == (fit.kv_tokens, fit.kv_tokens)


def _rounded(tokens: int) -> str:
    """An estimate deserves no more than three digits."""
    return f"{round(tokens, 3 - len(str(tokens))):,}"
