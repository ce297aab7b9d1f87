"""One measured point. Its fields are named as InferenceX's raw result keys, where it has them."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from orchestrator.results.schema.telemetry import (
    Bottleneck,
    Finding,
    RoleMetrics,
    SingleRequestBaseline,
)
from orchestrator.spec.schema.sweep import Sweep

# This numbers the way of measuring. In version 1, a router's delayed ACK could add 40 ms to TTFT.
METHOD_VERSION = 2

LATENCIES = tuple(
    f"{statistic}_{name}_ms"
    for name in ("ttft", "tpot", "itl", "e2el")
    for statistic in ("mean", "median", "p90", "p99", "p99.9")
)
THROUGHPUTS = ("total_token_throughput", "output_throughput", "request_throughput")

Verdict = Literal["valid", "unverified", "invalid"]

_Figure = Annotated[float, Meta(ge=0)] | None  # None if it was not measured
_Count = Annotated[int, Meta(ge=0)]


class Slot(NamedTuple):
    """The place of a point in its sweep."""

    concurrency: int
    rate: float  # It is 0 unless the sweep has several.
    repeat: int

    @property
    def load_level(self) -> str:
        return f"{self.concurrency} ({self.rate:g}/s)" if self.rate else str(self.concurrency)


class Lengths(Struct, frozen=True):
    mean_input: _Figure = None
    mean_output: _Figure = None


class LoadGeneratorStats(Struct, frozen=True):
    """How well the load generator kept up. Each figure is that of its worst process."""

    processes: int
    cpu_seconds: float
    busiest_core: float
    mean_lag_ms: float
    max_lag_ms: float


def _json_key(field: str) -> str:
    return "request_goodput:" if field == "request_goodput" else field.replace("p99_9", "p99.9")


class Point(Struct, frozen=True, kw_only=True, rename=_json_key):
    simulated: bool
    verdict: Verdict
    reasons: list[str]
    reason_codes: list[str] = []  # one for each reason
    notes: list[str]

    # What was asked for. A replay has no fixed lengths, and gives them as 0.
    isl: _Count
    osl: _Count
    range_ratio: float | None = None
    dataset: str | None = None  # With one, the lengths are 0 too.
    dataset_digest: str | None = None
    max_concurrency: _Count
    num_prompts: _Count
    request_rate: float | Literal["inf"] = "inf"
    is_one_of_rates: bool = False  # Its rate tells it from other points of its concurrency.
    burstiness: float = 1.0
    best_of: int = 1
    repeat: _Count

    # Where and how it was measured.
    gpus: dict[str, _Count]  # by role
    shared_gpus: _Count = 0  # These are counted under both prefill and decode.
    hosts: dict[str, str] = {}  # by process
    launch: str = ""  # Points have the same one if no worker was restarted between them.
    date: str = ""
    method: int = 1
    backend: str = "openai"
    model_id: str = ""
    tokenizer_id: str = ""
    caches_flushed: bool | None = None
    client: LoadGeneratorStats | None = None  # None for a replay, as aiperf does not report its lag
    canary: list[dict[str, Any]] = []

    # What became of the requests.
    completed: _Count
    failed: int = 0
    failures: dict[str, int] = {}  # by cause
    resent: int | None = None
    blank: int | None = None
    clumped: int | None = None
    held: int | None = None
    bundled: int | None = None  # answers that began with several tokens, which TPOT leaves out
    peak_concurrency: int | None = None
    peak_streaming: int | None = None
    duration: _Figure = None
    benchmark_start_time_unix: _Figure = None
    benchmark_end_time_unix: _Figure = None
    total_input_tokens: int | None = None
    total_output_tokens: int | None = None
    requested: Lengths = Lengths()
    achieved: Lengths = Lengths()
    mean_extra_input: float | None = None
    mean_cached_input: _Figure = None
    # These are shares of the input: what a cache with no limit would serve, and what was served.
    cache_hit_asked: _Figure = None
    cache_hit_achieved: _Figure = None
    input_lens: list[int] = []
    output_lens: list[int] = []

    request_throughput: _Figure = None
    request_goodput: _Figure = None
    # These may differ from the run's, since --resume allows another SLO.
    goodput_limits_ms: dict[str, float] = {}
    output_throughput: _Figure = None
    total_token_throughput: _Figure = None

    unmeasured: list[str] = []  # the latencies that a buffered stream has spoilt
    mean_ttft_ms: _Figure = None
    std_ttft_ms: _Figure = None
    median_ttft_ms: _Figure = None
    p90_ttft_ms: _Figure = None
    p99_ttft_ms: _Figure = None
    p99_9_ttft_ms: _Figure = None
    mean_tpot_ms: _Figure = None
    std_tpot_ms: _Figure = None
    median_tpot_ms: _Figure = None
    p90_tpot_ms: _Figure = None
    p99_tpot_ms: _Figure = None
    p99_9_tpot_ms: _Figure = None
    mean_itl_ms: _Figure = None
    std_itl_ms: _Figure = None
    median_itl_ms: _Figure = None
    p90_itl_ms: _Figure = None
    p99_itl_ms: _Figure = None
    p99_9_itl_ms: _Figure = None
    mean_e2el_ms: _Figure = None
    std_e2el_ms: _Figure = None
    median_e2el_ms: _Figure = None
    p90_e2el_ms: _Figure = None
    p99_e2el_ms: _Figure = None
    p99_9_e2el_ms: _Figure = None

    # What the servers showed. A point of an earlier release has no bottleneck.
    bottleneck: Bottleneck | None = None
    findings: list[Finding] = []
    ttft_stages_ms: dict[str, float] = {}
    roles: dict[str, RoleMetrics] = {}
    solo: SingleRequestBaseline | None = None
    series_start: float | None = None  # The measured load began at this `time` of its series.

    # Only where every GPU's power was measured.
    power_valid: int = 0
    avg_power_w: _Figure = None
    avg_total_gpu_power_w: _Figure = None
    total_gpu_energy_j: _Figure = None
    joules_per_successful_query: _Figure = None
    joules_per_input_token: _Figure = None
    joules_per_output_token: _Figure = None
    joules_per_total_token: _Figure = None
    prefill_gpu_energy_j: _Figure = None
    prefill_avg_power_w: _Figure = None
    prefill_joules_per_input_token: _Figure = None
    decode_gpu_energy_j: _Figure = None
    decode_avg_power_w: _Figure = None
    decode_joules_per_output_token: _Figure = None

    # Only with a request rate.
    offered_rate: _Figure = None
    achieved_rate: _Figure = None
    sustained: bool = True
    mean_wait_ms: _Figure = None
    std_wait_ms: _Figure = None
    median_wait_ms: _Figure = None
    p90_wait_ms: _Figure = None
    p99_wait_ms: _Figure = None
    p99_9_wait_ms: _Figure = None

    # Only for a replay.
    trace: str | None = None
    trace_digest: str | None = None
    canonical: bool = True
    tput_per_gpu: _Figure = None
    p90_interactivity: _Figure = None
    definitions: dict[str, str] = {}

    @property
    def name(self) -> str:
        """The point's file name without its suffix, which is unique within a run."""
        return point_name(self, self.slot)

    @property
    def slot(self) -> Slot:
        rate = self.request_rate if self.is_one_of_rates and self.request_rate != "inf" else 0
        return Slot(self.max_concurrency, rate, self.repeat)

    def figure(self, key: str) -> float | None:
        """The rate or the latency with this JSON key, or None if it was not measured."""
        if any(f"_{name}_" in key for name in self.unmeasured):
            return None
        if key in (per_gpu := self.per_gpu):
            return per_gpu[key]
        return getattr(self, key.replace(".", "_")) or None  # older points hold 0 for unmeasured

    @property
    def gpu_count(self) -> int:
        """How many GPUs served, or 0 if that is not known."""
        return sum(self.gpus.values()) - self.shared_gpus

    @property
    def per_gpu(self) -> dict[str, float | None]:
        """The total is over all GPUs, the output over decode's, and the input over prefill's."""
        total, output = self.total_token_throughput or 0, self.output_throughput or 0
        every = self.gpu_count
        shares = {
            "tput_per_gpu": (total, every),
            "output_tput_per_gpu": (output, self.gpus.get("decode", every)),
            "input_tput_per_gpu": (total - output, self.gpus.get("prefill", every)),
        }
        return {key: rate / gpus if rate and gpus else None for key, (rate, gpus) in shares.items()}

    @property
    def throughput(self) -> float | None:
        """Input and output tokens a second, for each GPU if their number is known."""
        return self.figure("tput_per_gpu" if self.gpus else "total_token_throughput")

    @property
    def interactivity(self) -> float | None:
        """Tokens a second for one user. InferenceX quotes the median, but p90 for a replay."""
        tpot = self.figure("p90_tpot_ms" if self.trace else "median_tpot_ms")
        return 1000 / tpot if tpot else None

    def as_json(self) -> dict[str, Any]:
        """Leaves out the keys of a request rate, a replay and energy, where they do not apply."""
        absent = {*(_OF_A_RATE if self.request_rate == "inf" else ())}
        absent |= {*(() if self.trace else _OF_A_REPLAY)}
        absent |= {
            key for key in (*ENERGY, "dataset", "dataset_digest") if getattr(self, key) is None
        }
        return {key: value for key, value in msgspec.to_builtins(self).items() if key not in absent}


def point_name(of: Point | Sweep, slot: Slot) -> str:
    workload = "replay" if of.trace else "dataset" if of.dataset else f"isl{of.isl}-osl{of.osl}"
    rate = f"-rate{slot.rate:.12g}" if slot.rate else ""
    return f"{workload}-conc{slot.concurrency}{rate}-r{slot.repeat}"


_OF_A_RATE = (
    *("offered_rate", "achieved_rate", "sustained", "is_one_of_rates"),
    *(key for key in Point.__struct_encode_fields__ if "_wait_" in key),
)
_OF_A_REPLAY = (
    "trace", "trace_digest", "canonical", "tput_per_gpu", "p90_interactivity", "definitions",
)  # fmt: skip
ENERGY = tuple(
    key for key in Point.__struct_fields__ if key.endswith(("_w", "_j")) or "joules" in key
)


REPLAY_DEFINITIONS = {
    "tput_per_gpu": "input and output tokens, cached or not, from the first request to the last "
    "answer, per second and per GPU",
    "p90_interactivity": "tokens/s per user, as 1000 / the 90th percentile of TPOT in ms",
}
