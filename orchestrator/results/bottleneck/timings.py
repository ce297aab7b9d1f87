"""Splits the mean request's time into stages, and finds the delay that each stage adds.

The stage where requests wait is not always the cause. For example, decode's queue also grows when
prefill is slow. So each wait is compared with that of the single-request baseline (one request
that had the deployment to itself), and with what the gauges of that stage show.

"Decode" here means the role that generates the answers. In an aggregated deployment, that is the
role "server".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from orchestrator.results.bottleneck.roles import FULL_CACHE, RoleActivity, RoleQueue

# Stages whose times add up to more than this many times TTFT must have run side by side.
_MAX_OVERLAP = 1.25


@dataclass(frozen=True)
class RequestTimings:
    """The seconds that the mean request spends in each stage. A time is None if no metric gives it.

    `e2el`, `ttft` and `tpot` are the client's figures. All others come from the workers' metrics.
    """

    roles: Mapping[str, RoleActivity]
    e2el: float
    ttft: float
    tpot: float
    rate: float | None = None  # Completed requests a second.
    is_single_request: bool = False  # Only one request was in flight at a time.
    baseline_transfer: float = 0  # A single request's KV transfer, which traffic cannot shorten.

    def role(self, name: str) -> RoleActivity:
        """Return the named role's activity, which is empty if the role gave no metrics."""
        return self.roles.get(name) or RoleActivity(name, ())

    @cached_property
    def prefill(self) -> RoleActivity:
        return self.role("prefill")

    @property
    def is_aggregated(self) -> bool:
        return "server" in self.roles

    @cached_property
    def decode(self) -> RoleActivity:
        """The role that generates the answers: "decode", or "server" if there is no such split."""
        return self.role("server" if self.is_aggregated else "decode")

    @cached_property
    def decode_queue(self) -> RoleQueue:
        return RoleQueue(self.decode)

    @property
    def after_first_token(self) -> float:
        return self.e2el - self.ttft

    def _seconds_for(self, requests: float | None) -> float | None:
        """Turn the mean number of requests in a phase into the seconds there (Little's law)."""
        if requests is None or not self.rate:
            return None
        return requests / self.rate

    @cached_property
    def admission_wait(self) -> float | None:
        """The wait for SGLang's decode to allocate KV cache, which comes before prefill."""
        timed = self.decode.mean_seconds("admission")
        return self._seconds_for(self.decode.gauge("unadmitted")) if timed is None else timed

    @cached_property
    def prefill_wait(self) -> float | None:
        """The time that a request spends in prefill's queue."""
        timed = self.prefill.mean_seconds("queue")
        return timed or self._seconds_for(self.prefill.gauge("waiting"))

    @cached_property
    def _held_by_prefill(self) -> float | None:
        """The whole time that a prefill worker holds a request, for whatever reason."""
        held = self.prefill.gauge("running", "waiting") or self.prefill.gauge("in_flight")
        return self.prefill.mean_seconds("request") or self._seconds_for(held)

    @cached_property
    def prefill_time(self) -> float | None:
        """The time that a request spends in prefill's queue and in prefill's computation.

        The time that prefill spends waiting for decode, or sending to decode, is left out.
        """
        if self._held_by_prefill is None:
            return None
        sending = 0 if self._decode_fetches_kv else (self.transfer or 0)
        return max(self._held_by_prefill - (self.admission_wait or 0) - sending, 0)

    @cached_property
    def _decode_fetches_kv(self) -> bool:
        """Whether the KV transfer happens while the request is in decode's queue, as in vLLM.

        In SGLang, prefill holds the request until it has sent the KV cache.
        """
        prefill_sends = self.prefill.mean_seconds("send") is not None
        return not prefill_sends and self.decode.mean_seconds("queue") is not None

    @cached_property
    def transfer(self) -> float | None:
        """The time that it takes to move a request's KV cache from prefill to decode."""
        sending = self.prefill.mean_seconds("send")
        if sending is not None:
            # A busy SGLang notices that a transfer has ended only after its next forward pass.
            forward_pass = self.prefill.mean_seconds("forward") or 0
            unnoticed = 0 if self.is_single_request else forward_pass
            return max(sending - unnoticed, min(self.baseline_transfer, sending))
        if self._decode_fetches_kv:
            return self.decode.mean_seconds("transfer") or self._estimate_untimed_fetch()
        # Dynamo's front end times the gap between prefill's first token and decode's.
        handover = self.role("router").mean_seconds("handover")
        first_token = self.decode.mean_seconds("first_token")
        if not handover or first_token is None:
            return None
        return max(handover - first_token, 0)

    def _estimate_untimed_fetch(self) -> float | None:
        """Estimate the KV transfer's time from decode's queue, since MoRI-IO has no timer for it.

        If a queued request has nothing else to wait for, then it is waiting for the transfer.
        """
        if self._held_by_prefill is None:
            return None
        queued = self.decode.mean_seconds("queue") or 0
        if self.is_single_request:
            fetching = queued
        elif self.decode_queue.cause:
            fetching = 0
        else:
            fetching = self._seconds_for(self.decode.gauge("awaiting_kv")) or 0
        # Decode may get the request at the same time as prefill, and then waits for prefill too.
        after_prefill = max(self.ttft - self._held_by_prefill, 0)
        return min(max(fetching, self.baseline_transfer), queued, after_prefill)

    @cached_property
    def decode_wait(self) -> float | None:
        """The time that a request spends in decode's queue, apart from its KV transfer."""
        queued = self.decode.mean_seconds("queue")
        if queued is not None:
            fetching = (self.transfer or 0) if self._decode_fetches_kv else 0
            return max(queued - fetching, 0)
        by_gauge = self._seconds_for(self.decode.gauge("waiting"))
        first_token = self.decode.mean_seconds("first_token")
        if not self.is_aggregated and by_gauge != 0 and first_token:
            return max(first_token - self.tpot, 0)  # A timer is more exact than a sampled gauge.
        return by_gauge

    @cached_property
    def outside_workers(self) -> float | None:
        """The time that a request spends in no worker: in the front end, or on the network."""
        in_prefill = self.prefill.mean_seconds("request")
        in_decode = self.decode.mean_seconds("request")
        if in_decode is None or (in_prefill is None and not self.is_aggregated):
            return None
        if self.decode.mean_seconds("kv_wait") is not None:
            # SGLang's prefill and decode both hold the request from its start.
            inside = max(in_prefill or 0, in_decode)
        else:
            inside = (in_prefill or 0) + in_decode
        return max(self.e2el - inside, 0)

    @property
    def ttft_stages(self) -> dict[str, float]:
        """The mean TTFT, split into the stages that were measured and a remainder named "rest".

        The dict is empty if prefill was not timed, or if the stages overlap too much to be added.
        """
        stages = {name: time for name, time in self._time_stages().items() if time is not None}
        total = sum(stages.values())
        if "prefill" not in stages or total > _MAX_OVERLAP * self.ttft:
            return {}
        if total <= self.ttft:
            return stages | {"rest": self.ttft - total}
        # The stages overlap a little, and the workers also time the requests that check the text.
        return {name: time * self.ttft / total for name, time in stages.items()}

    def _time_stages(self) -> dict[str, float | None]:
        if self.is_aggregated:
            computing = self.decode.mean_seconds("forward")
            return {"prefill_queue": self.decode_wait, "prefill": computing}
        if self.prefill_time is None:
            return {}
        computing = self.prefill.mean_seconds("forward")
        return {
            "admission": self.admission_wait,
            "prefill_queue": None if computing is None else max(self.prefill_time - computing, 0),
            "prefill": self.prefill_time if computing is None else computing,
            "transfer": self.transfer,
            "decode_queue": self.decode_wait,
        }


@dataclass(frozen=True)
class Delays:
    """The seconds that each part of the deployment adds to the mean request of a point."""

    measured: RequestTimings  # The timings under the point's traffic.
    baseline: RequestTimings | None  # The timings of one request that ran alone, if one did.

    @cached_property
    def total(self) -> float | None:
        """How much longer a request takes than it would alone, or None if none ran alone."""
        return self._extra_ttft + self._extra_generation if self.baseline else None

    @cached_property
    def by_cause(self) -> dict[str, float]:
        """The seconds by which each possible bottleneck delays the mean request.

        The keys "prefill", "transfer" (of the KV cache) and "router" name parts of the deployment.
        Decode has two keys: "capacity" is the wait for free KV cache or for a place in the batch,
        and "steps" is the cost of steps that are slower with a larger batch.
        """
        measured = self.measured
        capacity = self._capacity_wait
        router = self._router_delay
        if measured.is_aggregated:
            in_server = max((self.total or 0) - router, measured.decode_wait or 0)
            return {"capacity": capacity, "steps": max(in_server - capacity, 0), "router": router}

        other_ttft = max(self._extra_ttft - capacity, 0)
        # What a slow front end does not add to TTFT, it adds to the steps that the client sees.
        steps = max(self._extra_generation - max(router - other_ttft, 0), 0)
        prefill = self._prefill_delay(at_most=other_ttft - router)
        if capacity and (RoleQueue(measured.prefill).kv_usage or 0) >= FULL_CACHE:
            # Prefill's cache is full of prompts that decode has not fetched, so decode is at fault.
            capacity += prefill
            prefill = 0
        return {
            "prefill": prefill,
            "capacity": capacity,
            "steps": steps,
            "router": router,
            "transfer": measured.transfer or 0,
        }

    @property
    def _extra_ttft(self) -> float:
        return max(self.measured.ttft - self.baseline.ttft, 0) if self.baseline else 0

    @property
    def _extra_generation(self) -> float:
        """The extra seconds that the mean answer takes to generate, over an idle server's pace."""
        measured, baseline = self.measured, self.baseline
        if not (baseline and baseline.tpot and measured.tpot):
            return 0
        return max(1 - baseline.tpot / measured.tpot, 0) * measured.after_first_token

    @property
    def _router_delay(self) -> float:
        usual = (self.baseline.outside_workers or 0) if self.baseline else 0
        extra = max((self.measured.outside_workers or 0) - usual, 0)
        return min(extra, self.total or 0)

    @cached_property
    def _capacity_wait(self) -> float:
        """The wait that is caused by decode's own KV cache or by decode's own request limit."""
        measured = self.measured
        decodes_share = 1 - self._share_held_for_prefill
        admission = measured.admission_wait or 0
        queued = measured.decode_wait or 0
        if measured.decode.mean_seconds("admission") is not None:
            # SGLang times this wait itself, so no gauge has to confirm that decode was full.
            usual = (self.baseline.admission_wait or 0) if self.baseline else 0
            return min(max(admission - usual, 0) * decodes_share + queued, measured.ttft)
        if not measured.decode_queue.cause:
            return 0
        return min((admission + queued) * decodes_share, measured.ttft)

    @cached_property
    def _share_held_for_prefill(self) -> float:
        """The share of decode's capacity that is taken by requests that still wait for prefill."""
        measured, baseline = self.measured, self.baseline
        kv_wait = measured.decode.mean_seconds("kv_wait")
        if kv_wait is not None:
            usual = (baseline.decode.mean_seconds("kv_wait") or baseline.ttft) if baseline else 0
            in_decode = kv_wait + measured.after_first_token
            return max(kv_wait - usual, 0) / (in_decode or 1)
        occupancy = measured.decode_queue.occupancy
        both_waits = (measured.decode_wait or 0) + (measured.prefill_time or 0)
        do_waits_overlap = both_waits > _MAX_OVERLAP * measured.ttft
        if occupancy and occupancy.holding_cache and do_waits_overlap:
            return occupancy.awaiting_kv / occupancy.holding_cache
        return 0

    def _prefill_delay(self, at_most: float) -> float:
        """Return the seconds that load adds to a request in prefill, by queueing or slow batches.

        The result is capped at `at_most`, except that the wait in prefill's queue counts in full.
        It never exceeds the mean TTFT.
        """
        measured, baseline = self.measured, self.baseline
        queued = measured.prefill_wait or 0
        if not baseline or measured.prefill_time is None:
            return min(queued, measured.ttft)
        usual = baseline.prefill_time or max(baseline.ttft - (measured.transfer or 0), 0)
        caused_in_decode = (measured.admission_wait or 0) * self._share_held_for_prefill
        extra = measured.prefill_time - usual + caused_in_decode
        return min(max(min(extra, at_most), queued), measured.ttft)
