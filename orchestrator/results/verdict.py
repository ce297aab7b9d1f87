"""Whether a point's figures may be quoted, and why not."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec

from orchestrator.results.schema.point import Point, Verdict


class Reason(NamedTuple):
    effect: Literal["invalid", "unverified", "note"]
    code: str
    text: str


def worst_verdict(effects: Iterable[str]) -> Verdict:
    found = set(effects)
    return "invalid" if "invalid" in found else "unverified" if "unverified" in found else "valid"


PROFILED = "profiled"  # the code of the reason that a point under the profiler is invalid


MAX_FAILED_FRACTION = 0.01
LEAST_CONCURRENCY_FRACTION = 0.95
LEAST_STREAMING_FRACTION = 2 / 3
LEAST_NOT_STREAMING = 4
NOTED_CLUMPED_FRACTION = 0.05
SATURATED_CORE = 0.95
SATURATED_LAG_MS = 20
SATURATED_LAG_FRACTION = 0.1  # of the mean TTFT
PAUSED_MS = 1000
PAUSED_FRACTION = 0.01  # of the duration
INPUT_TOLERANCE = 0.02
MAX_CACHED_FRACTION = 0.05
MISSED_HITS = 0.1  # of the input
STRAY_TOKENS = 2  # such as the start token, or a first word that two prompts happen to share

UNFLUSHED = "the server's prefix cache could not be flushed"


def with_verdict(point: Point, reasons: Iterable[Reason]) -> Point:
    """The point with the verdict that these reasons give. Only the gravest are kept."""
    found = list(dict.fromkeys(reasons))
    verdict = worst_verdict(reason.effect for reason in found)
    return msgspec.structs.replace(
        point,
        verdict=verdict,
        reasons=[reason.text for reason in found if reason.effect == verdict],
        reason_codes=[reason.code for reason in found if reason.effect == verdict],
        notes=[reason.text for reason in found if reason.effect == "note"],
    )


def judge_requests(point: Point, examples: Mapping[str, str]) -> Iterator[Reason]:
    """`examples` has a message for each cause of failure."""
    total = point.num_prompts
    if point.failed:
        text = f"{point.failed} of {total} requests failed: "
        text += describe_failures(point.failures, examples)
        is_grave = point.failed > MAX_FAILED_FRACTION * total
        yield Reason("invalid" if is_grave else "note", "requests-failed", text)
    if point.resent:
        text = f"{point.resent} of {total} requests were sent again"
        yield Reason(
            "note", "resent", f"{text}, because the server had closed their idle connection"
        )
    if point.blank == point.completed > 0:
        text = "no answer had any text, so there is no first token to time"
        yield Reason("invalid" if total > 1 else "unverified", "no-text", text)
    clumps = f"the first tokens of {point.clumped} of {point.completed} answers arrived in a clump"
    if point.unmeasured:
        text = f"{clumps}, so TTFT, TPOT and ITL could not be measured: "
        text += "look for a proxy or a setting that buffers the stream, or raise a short osl"
        yield Reason("unverified", "buffered", text)
    elif (point.clumped or 0) > NOTED_CLUMPED_FRACTION * point.completed:
        text = f"{clumps}, which raises their TTFT. They are left out of TPOT"
        yield Reason("note", "clumped", text)
    if (point.held or 0) > NOTED_CLUMPED_FRACTION * point.completed:
        text = (
            f"{point.held} of {point.completed} answers were held back at their start, as when a "
            "router waits for prefill's reply. TTFT includes that wait, and TPOT is timed over the "
            "tokens after it"
        )
        yield Reason("note", "held", text)
    if (point.bundled or 0) > NOTED_CLUMPED_FRACTION * point.completed:
        text = (
            f"{point.bundled} of {point.completed} answers began with several tokens at once. "
            "TTFT includes their time, and TPOT is timed over the tokens after them, so it is "
            "higher than InferenceX's client would report"
        )
        yield Reason("note", "bundled", text)


def judge_traffic(point: Point, *, has_pauses: bool = False) -> Iterator[Reason]:
    """Whether the server was given, and took, the load that was asked for."""
    peak, wanted = point.peak_concurrency or 0, point.max_concurrency
    if point.request_rate == "inf":
        if peak < LEAST_CONCURRENCY_FRACTION * wanted and not (
            has_pauses or point.verdict == "invalid"
        ):
            text = f"concurrency {wanted} was never reached: the most was {peak}"
            yield Reason("invalid", "concurrency-not-reached", text)
    elif not point.sustained:
        text = (
            f"the load was not sustained: {point.offered_rate:.4g} requests a second "
            f"were offered and {point.achieved_rate:.4g} served, so it misses every limit"
        )
        yield Reason("unverified", "not-sustained", text)
    if peak >= wanted and point.mean_wait_ms:
        text = (
            f"arrivals were held back by the limit of {wanted} in flight, for "
            f"{point.mean_wait_ms:.0f} ms on average, which TTFT and E2EL leave out"
        )
        yield Reason("note", "held-back", text)
    streaming = point.peak_streaming or 0
    is_far_below = streaming < min(LEAST_STREAMING_FRACTION * peak, peak - LEAST_NOT_STREAMING)
    if is_far_below and point.mean_tpot_ms:
        text = (
            f"at most {streaming} of the {peak} requests in flight were streaming at once, "
            "and the rest were waiting for their first token"
        )
        yield Reason("note", "few-streaming", text)


def judge_client(point: Point) -> Iterator[Reason]:
    if not (client := point.client):
        return
    lag, core, duration = client.mean_lag_ms, client.busiest_core, point.duration or 0
    is_late = lag > max(SATURATED_LAG_MS, SATURATED_LAG_FRACTION * (point.mean_ttft_ms or 0))
    if client.max_lag_ms > max(PAUSED_MS, PAUSED_FRACTION * duration * 1000):
        text = f"the load generator stood still for {client.max_lag_ms / 1000:.1f} s"
        yield Reason("invalid", "client-paused", text)
    # In a very short point, writing the first requests is most of the work.
    elif is_late or (core > SATURATED_CORE and duration > 1):
        text = (
            f"the client was saturated ({core:.0%} of a core, {lag:.0f} ms late on average): "
            "raise --processes, or run it on a node with --client-host"
        )
        yield Reason("note" if point.simulated else "invalid", "client-saturated", text)


def judge_input(point: Point, template_tokens: int) -> Iterator[Reason]:
    """`template_tokens` is how many more than were sent the server counts in any prompt."""
    sent, extra = point.requested.mean_input or 0, point.mean_extra_input
    if extra is None:
        if point.completed:
            yield Reason("note", "input-uncounted", "the server did not count its input tokens")
    elif is_input_unexplained(point, template_tokens):
        text = (
            f"the server counted {sent + extra:.0f} input tokens for the {sent:.0f} sent, "
            "which no chat template explains: check --tokenizer, and any limit on a prompt"
        )
        # The simulator counts with a vocabulary of its own, whichever tokenizer is rehearsed.
        yield Reason("note" if point.simulated else "invalid", "input-differs", text)
    elif is_input_unexplained(point, 0):
        text = (
            f"the server counts {template_tokens:+} tokens in every prompt, as a chat "
            "template would. The throughput counts the input as it was sent"
        )
        yield Reason("note", "server-template", text)


def is_input_unexplained(point: Point, template_tokens: int) -> bool:
    """Whether the server's count of the input is further from ours than that template explains."""
    extra, tolerance = point.mean_extra_input, INPUT_TOLERANCE * (point.requested.mean_input or 0)
    return extra is not None and abs(extra - template_tokens) > tolerance + STRAY_TOKENS


def has_unplanned_hits(point: Point, shared_tokens: int) -> bool:
    """Whether more was cached than the `shared_tokens` that a prompt is meant to share."""
    read, cached = point.achieved.mean_input or 0, point.mean_cached_input or 0
    shared = shared_tokens + max(point.mean_extra_input or 0, 0) + STRAY_TOKENS
    return bool(read) and cached - shared > MAX_CACHED_FRACTION * read


def judge_cache(
    point: Point, shared_tokens: int, *, is_flushed: bool, is_reused: bool, are_prompts_new: bool
) -> Iterator[Reason]:
    """A cache may well hold `shared_tokens` of the mean prompt, such as its chat template."""
    hits = ""
    if has_unplanned_hits(point, shared_tokens):
        share = (point.mean_cached_input or 0) / (point.achieved.mean_input or 1)
        hits = f"the server took {share:.0%} of the input from its cache"
    if is_reused and not is_flushed:
        text = f"{UNFLUSHED}, and the prompts are reused" + (f": {hits}" if hits else "")
        yield Reason("unverified", "prompts-reused", text)
        return
    if hits:
        yield Reason("invalid", "cache-hits", f"{hits}, which the workload did not ask for")
    if not is_flushed:
        text = f"{UNFLUSHED}, but the prompts were new to it" if are_prompts_new else UNFLUSHED
        yield Reason("note", "not-flushed", text)


def judge_hit_rate(asked: float, achieved: float | None) -> Iterator[Reason]:
    if achieved is not None and achieved < asked - MISSED_HITS:
        text = (
            f"the cache served {achieved:.0%} of the input, and could have served {asked:.0%}: "
            "it may be off or too small, or the router may send a prefix to several workers"
        )
        yield Reason("note", "cache-missed", text)


def describe_failures(counts: Mapping[str, int], examples: Mapping[str, str]) -> str:
    return "; ".join(
        f"{count} x {cause}" + (f" ({examples[cause]})" if examples.get(cause) else "")
        for cause, count in counts.items()
    )
