"""The parts of a point that come from the servers' metrics, such as its bottleneck."""

from typing import Literal

from msgspec import Struct

# "server" is a worker that does both prefill and decode. "none" means that nothing is saturated.
Stage = Literal["none", "prefill", "transfer", "decode", "server", "router", "client", "unknown"]

# How each stage is named in a sentence.
STAGE_NAMES = {
    "prefill": "prefill",
    "transfer": "the KV transfer",
    "decode": "decode",
    "server": "the server",
    "router": "the front end",
    "client": "the load generator",
}
# The stages of TTFT and their labels, in the order that a request passes through them.
TTFT_STAGES = {
    "admission": "wait for decode to admit",
    "prefill_queue": "wait for prefill",
    "prefill": "prefill",
    "transfer": "KV transfer",
    "decode_queue": "wait for decode",
    "rest": "front end and the rest",
}


class Bottleneck(Struct, frozen=True):
    """The stage that limited a point, with the evidence for that and advice on what to change."""

    stage: Stage
    cause: str  # A code, such as "kv-full". docs/reference/bottlenecks.md lists them all.
    evidence: str
    advice: str = ""
    # For each stage, the share of a request's time that the stage adds, where that is known.
    shares: dict[str, float] = {}

    @property
    def headline(self) -> str:
        """The conclusion in a few words, such as "decode is the bottleneck"."""
        if self.stage == "none":
            return "nothing is saturated"
        if self.stage == "unknown":
            return "the bottleneck is not known"
        return f"{STAGE_NAMES[self.stage]} is the bottleneck"


class Finding(Struct, frozen=True):
    """Something in the servers' metrics that deserves a look, such as a throttled GPU."""

    code: str
    text: str


class RoleMetrics(Struct, frozen=True, omit_defaults=True):
    """What the workers of one role, such as decode, reported during a point."""

    # The numbers of requests are means over time, summed over the role's workers.
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None  # The fullest rank's mean usage of its KV cache, from 0 to 1.
    cache_hits: float | None = None  # The prompt tokens that the prefix cache served.
    retractions: float | None = None  # How often a running request was evicted.
    accept_length: float | None = None  # The tokens that a step yields under speculative decoding.
    busiest_share: float | None = None  # The busiest rank's requests, divided by the ranks' mean.


class SingleRequestBaseline(Struct, frozen=True):
    """The latencies of one extra request that was sent after a point, to an idle deployment."""

    # These two are Unix times, by the same clock as the point's samples of the servers.
    start: float
    end: float
    e2el_ms: float
    ttft_ms: float
    tpot_ms: float | None
