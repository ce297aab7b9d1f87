"""Checks what became of a point's prompt tokens.

The server must have read as many as were sent, its prefix cache must have served only those that
the workload meant it to, and decode must have got them from prefill.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from orchestrator.adapters.engines.base import PromptTokens
from orchestrator.bench.attempt import Attempt, Evidence, Observer
from orchestrator.bench.load.generator import Measurement
from orchestrator.deploy.checks.transfer import prompt_tokens, transfer_since
from orchestrator.progress.events import Progress
from orchestrator.results import Point, Reason
from orchestrator.results.bottleneck.summary import (
    SourceSummary,
    Window,
    sum_measured,
    summarise_sources,
)
from orchestrator.results.schema.telemetry import Bottleneck
from orchestrator.results.verdict import (
    UNFLUSHED,
    has_unplanned_hits,
    is_input_unexplained,
    judge_cache,
    judge_hit_rate,
    judge_input,
)

# Prefill's metrics speak for the whole point if they account for this share of its input.
MIN_ACCOUNTED_SHARE = 0.9
# Health checks and the canary give even an idle worker up to this share of a point's input.
IDLE_SHARE = 0.05


class PromptCounts(NamedTuple):
    """The prompt tokens that one worker counted during a point, by where their KV came from."""

    worker: str
    computed: float
    cached: float
    transferred: float | None  # None if the worker's engine does not count these apart.

    @property
    def total(self) -> float:
        return self.computed + self.cached + (self.transferred or 0)


def _sampled_prompt_counts(attempt: Attempt, point: Point, role: str) -> list[PromptCounts]:
    """Return the prompt tokens of each worker in this role whose sampled metrics count them.

    `Telemetry` must have finished, since it takes the last sample and sets `series_start`.
    """
    if point.series_start is None:
        return []
    series = attempt.folder.series(attempt.point_name)
    window = Window(point.series_start, point.series_start + (point.duration or 0))
    ranks_by_worker: dict[str, list[SourceSummary]] = defaultdict(list)
    for rank in summarise_sources(series, "servers", window):
        if rank.names["role"] == role:
            ranks_by_worker[rank.names["process"]].append(rank)

    counts = []
    for worker, ranks in ranks_by_worker.items():
        computed, cached, transferred = (
            sum_measured(rank.rise(column) for rank in ranks)
            for column in ("prompt_tokens", "cache_hits", "transferred_tokens")
        )
        if computed is not None:
            counts.append(PromptCounts(worker, computed, cached or 0, transferred))
    return counts


# ---- Did the server read what was sent?


class InputLengthCheck(Observer):
    """Checks that the server counted as many input tokens as were sent."""

    def finish(self, point: Point, measurement: Measurement) -> Evidence:
        if measurement.batch.has_messages and self.attempt.sweep.turns > 1:
            return Evidence()  # The server's chat template adds tokens to each message.
        needs_probe = is_input_unexplained(point, 0) and not self.attempt.must_stop()
        template_tokens = self._measure_template_tokens() if needs_probe else 0
        return Evidence(list(judge_input(point, template_tokens)))

    def _measure_template_tokens(self) -> int:
        """Return how many tokens the server adds to every prompt, by sending it a single word."""
        self.attempt.show(Progress("measuring the server's chat template"))
        request, outcome = self.attempt.probe(words=1, osl=1)
        return outcome.input_tokens - request.input_tokens if outcome.input_tokens else 0


# ---- Did the prefix cache serve only what it should?


class CacheFlush(Observer):
    """Empties the prefix cache before a point, and records the hits without judging them."""

    def start(self) -> None:
        flush = self.attempt.tasks.start(self.attempt.server.flush_caches)
        self.attempt.wait_for([flush], "flushing caches")
        self.attempt.is_flushed = flush.done() and flush.result()

    def finish(self, point: Point, measurement: Measurement) -> Evidence:
        is_flushed = self.attempt.is_flushed
        reasons = [] if is_flushed else [Reason("note", "not-flushed", UNFLUSHED)]
        fields = {"caches_flushed": is_flushed, "mean_cached_input": self._reported_hits(point)}
        return Evidence(reasons, fields)

    def _reported_hits(self, point: Point) -> float | None:
        """Return the mean cached prompt tokens that the server's responses reported for a point.

        Return None if the engine also counts as cached the KV cache that prefill sent to decode.
        """
        probes = self.attempt.server.probes
        if probes and probes.engine.counts_transfer_as_cached and len(probes.plan.groups) > 1:
            return None
        return point.mean_cached_input


class CacheHitCheck(CacheFlush):
    """Empties the prefix cache before a point, and then compares its hits with those expected.

    This suits a workload that knows what its prompts share, which may be only the chat template.
    """

    def finish(self, point: Point, measurement: Measurement) -> Evidence:
        attempt = self.attempt
        planned_hits = (point.cache_hit_asked or 0) * (point.achieved.mean_input or 0)
        shared_tokens = attempt.vocabulary.overhead + round(planned_hits)
        point = msgspec.structs.replace(point, mean_cached_input=self._reported_hits(point))
        reasons: list[Reason] = []
        if has_unplanned_hits(point, shared_tokens) and self._may_be_foreign_and_disaggregated():
            cached, reasons = self._hits_apart_from_transfer(point)
            point = msgspec.structs.replace(point, mean_cached_input=cached)
        reasons += judge_cache(
            point,
            shared_tokens,
            is_flushed=attempt.is_flushed,
            is_reused=attempt.sweep.reuse_prompts,
            are_prompts_new=attempt.are_prompts_new,
        )
        fields = {
            "caches_flushed": attempt.is_flushed,
            "mean_cached_input": point.mean_cached_input,
        }
        if point.cache_hit_asked:
            hit_rate = _hit_rate(point)
            fields["cache_hit_achieved"] = hit_rate
            reasons += judge_hit_rate(point.cache_hit_asked, hit_rate)
        return Evidence(reasons, fields)

    def _may_be_foreign_and_disaggregated(self) -> bool:
        server = self.attempt.server
        return not server.plan and all(source.role != "server" for source in server.sources)

    def _hits_apart_from_transfer(self, point: Point) -> tuple[float | None, list[Reason]]:
        """Return a prompt's mean tokens from the prefix cache, and any caveats about that figure.

        A decode worker may report the KV cache that prefill sent it as cached tokens, so prefill's
        metrics are preferred. The figure is None if the two cannot be told apart.
        """
        attempt = self.attempt
        mean_input = point.achieved.mean_input or 0
        reported = point.mean_cached_input or 0
        claim = f"the answers report {reported / mean_input:.0%} of the input as cached"
        prefills = _sampled_prompt_counts(attempt, point, "prefill")
        prefill_tokens = sum(worker.total for worker in prefills)
        if prefill_tokens and prefill_tokens >= MIN_ACCOUNTED_SHARE * mean_input * point.completed:
            share = sum(worker.cached for worker in prefills) / prefill_tokens
            text = f"{claim}, but prefill's metrics show {share:.0%}, so orch uses that figure"
            return share * mean_input, [Reason("note", "transfer-as-cache", text)]
        remedy = "to find out, pass --metrics prefill=URL for every prefill worker"
        if attempt.is_flushed or (attempt.are_prompts_new and not attempt.sweep.reuse_prompts):
            text = f"{claim}. The prompts were new, so that count may be a KV transfer: {remedy}"
            return None, [Reason("note", "transfer-as-cache", text)]
        if attempt.sweep.reuse_prompts:  # `judge_cache` doubts such a point in any case.
            return reported, []
        text = (
            f"{claim}. That count may be real cache hits on the dataset's rows, or a KV transfer: "
            f"{remedy}"
        )
        return None, [Reason("unverified", "cache-or-transfer", text)]


def _hit_rate(point: Point) -> float | None:
    """Return the share of the input that a cache served, by the answers or else by the metrics."""
    if point.mean_cached_input is not None and point.achieved.mean_input:
        return round(point.mean_cached_input / point.achieved.mean_input, 4)
    for role in point.roles.values():
        if role.cache_hits is not None and point.total_input_tokens:
            return round(min(role.cache_hits / point.total_input_tokens, 1), 4)
    return None


# ---- Did decode get its prompts from prefill?


class TransferCheck(Observer):
    """Checks that decode got its KV cache from prefill. Some engines silently recompute it."""

    _counts_before: Future[dict[str, PromptTokens]] | None = None

    def start(self) -> None:
        if probes := self.attempt.server.probes:
            self._counts_before = self.attempt.tasks.start(prompt_tokens, probes)
            self.attempt.wait_for([self._counts_before], "reading the workers' counters")

    def finish(self, point: Point, measurement: Measurement) -> Evidence:
        if not point.completed or self.attempt.must_stop():
            return Evidence()
        reason = self._find_problem(point)
        if not reason:
            return Evidence()
        if reason.effect != "invalid":
            return Evidence([reason])
        # Any advice on the bottleneck would be for a layout that did not run.
        bottleneck = Bottleneck("unknown", "invalid-point", "Decode did prefill's work.")
        return Evidence([reason], {"bottleneck": bottleneck})

    def _find_problem(self, point: Point) -> Reason | None:
        probes = self.attempt.server.probes
        if probes and self._counts_before:
            problem = transfer_since(probes, self._counts_before.result())
            return Reason("invalid", *problem) if problem else None
        prefills = _sampled_prompt_counts(self.attempt, point, "prefill")
        decodes = _sampled_prompt_counts(self.attempt, point, "decode")
        return judge_transfer(prefills, decodes, point.total_input_tokens or 0)


def judge_transfer(
    prefills: Sequence[PromptCounts], decodes: Sequence[PromptCounts], input_tokens: int
) -> Reason | None:
    """Return a reason if the counts show that decode computed the prompts itself, or else None.

    The counts are of the workers that --metrics names, which may be only some of the server's.
    """
    negligible = IDLE_SHARE * input_tokens
    is_prefill_idle = bool(prefills) and sum(worker.total for worker in prefills) < negligible
    if is_prefill_idle and not decodes:
        text = (
            "the prefill workers named by --metrics served nothing: pass --metrics for every "
            "prefill and decode worker"
        )
        return Reason("unverified", "prefill-idle", text)
    for worker in decodes:
        if worker.computed <= max(worker.total / 2, negligible / len(decodes)):
            continue
        text = (
            f"{worker.worker} computed the prompts itself "
            f"({worker.computed:.0f} of its {worker.total:.0f} prompt tokens)"
        )
        if is_prefill_idle:
            return Reason("invalid", "no-transfer", f"prefill served nothing, and {text}")
        # An engine that does not count transferred tokens apart counts them as computed.
        if worker.transferred is not None:
            return Reason("invalid", "no-transfer", text)
    return None
