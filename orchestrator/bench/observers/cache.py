"""Empties the prefix cache before a point, and judges the hits that the server reports."""

import msgspec

from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer
from orchestrator.bench.observers.prompt_counts import prompt_counts
from orchestrator.results import Point, Reason
from orchestrator.results.verdict import UNFLUSHED, has_unplanned_hits, judge_cache, judge_hit_rate

# Prefill's metrics speak for the whole point if they account for this share of its input.
LEAST_ACCOUNTED_SHARE = 0.9


class CacheFlush(Observer):
    """For a workload that is meant to have cache hits."""

    def start(self) -> None:
        flushing = self.attempt.tasks.start(self.attempt.server.flush_caches)
        self.attempt.wait_for([flushing], "flushing caches")
        self.attempt.is_flushed = flushing.done() and flushing.result()

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        is_flushed = self.attempt.is_flushed
        reasons = [] if is_flushed else [Reason("note", "not-flushed", UNFLUSHED)]
        fields = {"caches_flushed": is_flushed, "mean_cached_input": self._reported_hits(point)}
        return Evidence(reasons, fields)

    def _reported_hits(self, point: Point) -> float | None:
        """Return the cached tokens of the mean answer, or None if they count the KV transfer."""
        probes = self.attempt.server.probes
        if probes and probes.engine.counts_transfer_as_cached and len(probes.plan.groups) > 1:
            return None
        return point.mean_cached_input


class PlannedCache(CacheFlush):
    """For a workload that knows what its prompts share, which may be only the chat template."""

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        attempt = self.attempt
        asked_tokens = (point.cache_hit_asked or 0) * (point.achieved.mean_input or 0)
        shared = attempt.vocabulary.overhead + round(asked_tokens)
        point = msgspec.structs.replace(point, mean_cached_input=self._reported_hits(point))
        reasons: list[Reason] = []
        if has_unplanned_hits(point, shared) and self._may_count_a_transfer():
            cached, reasons = self._hits_apart_from_transfer(point)
            point = msgspec.structs.replace(point, mean_cached_input=cached)
        reasons += judge_cache(
            point,
            shared,
            is_flushed=attempt.is_flushed,
            is_reused=attempt.sweep.reuse_prompts,
            are_prompts_new=attempt.are_prompts_new,
        )
        fields = {
            "caches_flushed": attempt.is_flushed,
            "mean_cached_input": point.mean_cached_input,
        }
        if point.cache_hit_asked:
            fields["cache_hit_achieved"] = achieved = _hit_rate(point)
            reasons += judge_hit_rate(point.cache_hit_asked, achieved)
        return Evidence(reasons, fields)

    def _may_count_a_transfer(self) -> bool:
        """Whether the server is somebody else's, and is not known to be aggregated."""
        server = self.attempt.server
        return not server.plan and all(source.role != "server" for source in server.sources)

    def _hits_apart_from_transfer(self, point: Point) -> tuple[float | None, list[Reason]]:
        """Return the true cached tokens of the mean prompt, or None if unknown, and the reasons.

        A decode worker may report the KV cache that prefill sent it as cached tokens.
        """
        attempt, read = self.attempt, point.achieved.mean_input or 0
        reported = point.mean_cached_input or 0
        said = f"the answers report {reported / read:.0%} of the input as cached"
        prefills = prompt_counts(attempt, point, "prefill")
        handled = sum(worker.handled for worker in prefills)
        if handled and handled >= LEAST_ACCOUNTED_SHARE * read * point.completed:
            cached = read * sum(worker.cached for worker in prefills) / handled
            text = f"{said}, and prefill's metrics show {cached / read:.0%}, which orch goes by"
            return cached, [Reason("note", "transfer-as-cache", text)]
        remedy = "--metrics prefill=URL for every prefill worker would tell"
        if attempt.is_flushed or (attempt.are_prompts_new and not attempt.sweep.reuse_prompts):
            text = f"{said}. The prompts were new, so that count may be a KV transfer: {remedy}"
            return None, [Reason("note", "transfer-as-cache", text)]
        if attempt.sweep.reuse_prompts:  # `judge_cache` doubts such a point in any case.
            return reported, []
        text = f"{said}. A cache may have had the rows, or that may be a KV transfer: {remedy}"
        return None, [Reason("unverified", "cache-or-transfer", text)]


def _hit_rate(point: Point) -> float | None:
    """Return the share of the input that a cache served, by the answers or else by the metrics."""
    if point.mean_cached_input is not None and point.achieved.mean_input:
        return round(point.mean_cached_input / point.achieved.mean_input, 4)
    for role in point.roles.values():
        if role.cache_hits is not None and point.total_input_tokens:
            return round(min(role.cache_hits / point.total_input_tokens, 1), 4)
    return None
