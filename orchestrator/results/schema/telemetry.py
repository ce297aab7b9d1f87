"""What was seen of the servers during a point, and what that says of its bottleneck."""

from typing import Literal

from msgspec import Struct

Stage = Literal["none", "prefill", "transfer", "decode", "server", "router", "client", "unknown"]

STAGE_NAMES = {
    "prefill": "prefill",
    "transfer": "the KV transfer",
    "decode": "decode",
    "server": "the server",
    "router": "the front end",
    "client": "the client",
}
# The stages of TTFT, in the order that a request passes them.
TTFT_STAGES = {
    "admission": "wait for room in decode",
    "prefill_queue": "wait for prefill",
    "prefill": "prefill",
    "transfer": "KV transfer",
    "decode_queue": "wait for decode",
    "rest": "front end and the rest",
}


class Bottleneck(Struct, frozen=True):
    stage: Stage
    cause: str
    evidence: str
    advice: str = ""
    # The share of a request's time that each suspect costs it, where that could be worked out.
    shares: dict[str, float] = {}

    @property
    def headline(self) -> str:
        others = {"none": "nothing is saturated", "unknown": "the limit is not known"}
        return others.get(self.stage) or f"{STAGE_NAMES[self.stage]} is the limit"


class Finding(Struct, frozen=True):
    """Something beside the bottleneck that deserves a look."""

    code: str
    text: str


class RoleMetrics(Struct, frozen=True, omit_defaults=True):
    """Counts of requests are means over the point, summed over the role's workers."""

    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None  # the mean, from 0 to 1, of the fullest rank
    cache_hits: float | None = None  # the prompt tokens that its prefix cache served
    retractions: float | None = None
    accept_length: float | None = None
    busiest_share: float | None = None  # the busiest rank's load, over the mean of them all


class SingleRequestBaseline(Struct, frozen=True):
    """The times of one more request, which had the deployment to itself."""

    start: float  # These two are by the `time` of the series.
    end: float
    e2el_ms: float
    ttft_ms: float
    tpot_ms: float | None
