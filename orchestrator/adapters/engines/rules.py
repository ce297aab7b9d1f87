"""Every engine gets these rules by returning an `Effective`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from orchestrator.adapters.engines.settings import EffectiveSettings, EffectiveValue
from orchestrator.spec.diagnostics import Level, Origin
from orchestrator.spec.plan import Group, Key
from orchestrator.spec.plan.rules import Draft, Finding, Rule, rule

Pair = tuple[EffectiveSettings, EffectiveSettings]
SEND_QUEUE, BNXT_SEND_QUEUE = Key("env", "MORI_IO_QP_MAX_SEND_WR"), 4351
SEND_QUEUE_REMEDY = (
    f"In the cluster file's env, set {SEND_QUEUE}: 4096 and MORI_IO_QP_MAX_CQE: 8192."
)
# Prefill holds a part of the streams, so a sweep must pass decode's limit to fill it.
_FILLS_DECODE = 1.5
_SET_ONCE = "Set it once, at the top of the topology."


def with_shared_rules(
    own: list[Rule], read: Callable[[Draft, Group], EffectiveSettings]
) -> list[Rule]:
    """An engine's own rule that has a shared rule's code reports the findings of both."""

    def groups(draft: Draft) -> list[EffectiveSettings]:
        return [read(draft, group) for group in draft.plan.groups if group.is_complete]

    def pairs(draft: Draft) -> list[Pair]:
        return [(found[0], found[1])] if len(found := groups(draft)) == 2 else []

    def joined(shared: Rule, added: Rule) -> Rule:
        return replace(added, check=lambda draft: [*shared.check(draft), *added.check(draft)])

    rules = {found.code: found for found in own}
    for shared in (
        rule("out-of-range", "error", "the engine's argument checks", groups)(out_of_range),
        rule("wrong-vendor", "error", "github.com/ROCm/mori, github.com/ROCm/aiter", groups)(
            wrong_vendor
        ),
        rule("sweep-above-capacity", "warning", "the scheduler's source", groups)(above_capacity),
        rule("request-too-long", "error", "InferenceX commit 9bb01ec5f", groups)(request_too_long),
        rule("mtp-mislabelled", "warning", "InferenceX commit 1a57669d9", groups)(mtp_mislabelled),
        rule("send-queue-too-deep", "warning", "InferenceX commit 76d89d0f7", groups)(
            send_queue_too_deep
        ),
        rule("kv-mismatch", "error", "the KV connectors' source", pairs)(kv_mismatch),
        rule("context-mismatch", "warning", "InferenceX commit 9bb01ec5f", pairs)(context_mismatch),
        rule("speculation-mismatch", "warning", "InferenceX#2305", pairs)(speculation_mismatch),
    ):
        rules[shared.code] = joined(shared, rules[shared.code]) if shared.code in rules else shared
    return list(rules.values())


def out_of_range(worker: EffectiveSettings) -> Iterator[Finding]:
    """The parser takes these values, and the server then fails on them."""
    origin, memory = worker.settings.origin, worker.memory_fraction
    for size in worker.sizes:
        if size.value is not None and size.value < 1:
            yield Finding(f"{size.name} is {size.value}", "Give 1 or more.", origin(size.key))
    with contextlib.suppress(ValueError):  # The rule bad-flag-value reports text that is no number.
        if memory.value and not 0 < float(memory.value) <= 1:
            remedy = "Give a fraction, such as 0.85."
            yield Finding(f"{memory.name} is {memory.value}", remedy, origin(memory.key))


def wrong_vendor(worker: EffectiveSettings) -> Iterator[Finding]:
    """MoRI and AITER run only on AMD GPUs."""
    cluster = worker.settings.draft.cluster.spec
    for backend in worker.backends if cluster.is_nvidia else ():
        if (backend.value or "").lower().startswith(("mori", "aiter", "rocm")):
            message = f"{backend.name} {backend.value} needs an AMD GPU, not {cluster.gpu_arch}"
            remedy = "Use a recipe for NVIDIA, or fix gpu_arch."
            yield Finding(message, remedy, worker.settings.origin(backend.key))


def above_capacity(worker: EffectiveSettings) -> Iterator[Finding]:
    """Requests past the running limit wait in a queue, so the point measures the queue."""
    settings, sharing = worker.settings, worker.ranks_per_request_limit
    highest = max((sweep := settings.draft.plan.sweep).concurrency, default=0)
    ranks, each = settings.group.workers * worker.dp, worker.requests_per_rank.value or 0
    if settings.generates and 0 < ranks * each < highest:
        only_fills = settings.role == "decode" and highest <= _FILLS_DECODE * ranks * each
        change = settings.set_limit("max_running_requests", -(-highest // ranks) * sharing)
        yield Finding(
            f"the sweep goes to {highest}, "
            f"and {settings.role} runs {ranks // sharing} x {each * sharing} requests",
            f"Add workers, lower --conc, or {change}",
            settings.origin(worker.requests_per_rank.key),
            "note"
            if only_fills or sweep.has_own_lengths
            else None,  # A replay's sessions also pause.
        )


def request_too_long(worker: EffectiveSettings) -> Iterator[Finding]:
    """A request must fit the context and the KV pool, or it fails or is cut short."""
    settings, sweep = worker.settings, worker.settings.draft.plan.sweep
    both, alone = (sweep.isl + sweep.osl, f"{sweep.isl} in + {sweep.osl} out"), (sweep.isl, "input")
    counts_output = settings.generates or worker.prefill_counts_output
    context, pool = worker.context_length, worker.kv_pool_tokens
    for room, limit, (tokens, what), spare in (
        (context, "context_length", both if counts_output else alone, 0),
        (pool, "max_total_tokens", both if settings.generates else alone, 1),
    ):
        if room and 0 < (room.value or 0) < tokens + spare and not sweep.has_own_lengths:
            yield Finding(
                f"the sweep's {what} needs {tokens + spare} tokens, "
                f"and {settings.role}'s {room.name} is {room.value}",
                f"Shorten the requests, or {settings.set_limit(limit, tokens + 1)}",
                settings.origin(room.key),
            )
    is_always_full = (
        context.value == both[0] and sweep.range_ratio == 1 and not sweep.has_own_lengths
    )
    if worker.reserves_a_token and settings.generates and is_always_full:
        yield Finding(
            f"{both[1]} fills {settings.role}'s {context.name}, so each answer is cut short",
            f"Leave room: {settings.set_limit('context_length', both[0] + 2)}",
            settings.origin(context.key),
            "warning",
        )


def mtp_mislabelled(worker: EffectiveSettings) -> Iterator[Finding]:
    """`mtp` labels the results and turns the chat template on, so it must be what runs."""
    group, tokens = worker.settings.group, worker.speculative_tokens
    if tokens and tokens.value != group.mtp:
        message = f"{group.role} has mtp {group.mtp}, and speculates {tokens.value} tokens"
        remedy = f"Set {group.role}.mtp, and leave {tokens.name} to orch."
        yield Finding(message, remedy, worker.settings.origin(tokens.key))


def send_queue_too_deep(worker: EffectiveSettings) -> Iterator[Finding]:
    """Broadcom's bnxt_re NICs allow a send queue of about 4351 entries.

    This knows them by name, and preflight by their driver.
    """
    settings = worker.settings
    named = (*settings.draft.cluster.spec.rdma_devices, *settings.ranks[0].argv)
    if (depth := settings.number(SEND_QUEUE) or 0) > BNXT_SEND_QUEUE and "bnxt" in " ".join(named):
        message = f"{SEND_QUEUE} is {depth}, and bnxt_re allows about {BNXT_SEND_QUEUE}"
        yield Finding(message, SEND_QUEUE_REMEDY, settings.origin(SEND_QUEUE))


def kv_mismatch(pair: Pair) -> Iterator[Finding]:
    """Both roles need one page size, KV dtype and transfer backend, or every request fails.

    A default can depend on the model and the backend, so setting it on one role is not enough.
    Only vLLM's NIXL connector can convert between some page sizes.
    """
    for prefill, decode in zip(pair[0].kv_format, pair[1].kv_format, strict=True):
        if message := _difference(prefill, decode):
            forced = next((each for each in (decode, prefill) if each.forced_by), None)
            may_agree = prefill.is_open or decode.is_open
            level: Level | None = None
            if may_agree or prefill.key == pair[0].convertible:
                level = "warning"
            remedy = f"Give the other role {forced.key} {forced.value}." if forced else _SET_ONCE
            if prefill.forced_by and decode.forced_by:
                remedy = "Use attention backends that take the same page size."
            yield Finding(message, remedy, _culprit(pair, prefill.key), level)


def context_mismatch(pair: Pair) -> Iterator[Finding]:
    """A request that only one role refuses as too long wastes the other's work, and may hang.

    The hang was seen with the shorter context on prefill. Otherwise a sweep that fits gets a note.
    """
    lengths = [worker.context_length for worker in pair]
    if pair[0].prefill_counts_output and (message := _difference(*lengths)):
        shortest = min(length.value for length in lengths if length.value is not None)
        remedy = f"To match them: --set limits.context_length={shortest}"
        origin, sweep = _culprit(pair, lengths[0].key), pair[0].settings.draft.plan.sweep
        fits = sweep.concurrency and not sweep.has_own_lengths and sweep.isl + sweep.osl <= shortest
        level: Level | None = "note" if fits and lengths[1].value == shortest else None
        yield Finding(f"{message}: longer requests hang or fail", remedy, origin, level)


def speculation_mismatch(pair: Pair) -> Iterator[Finding]:
    """A draft model has a KV cache too, which decode gets only if prefill computes it.

    Without it the transfer fails or accuracy drops: GSM8K went from 0.96 to 0.88 on SGLang 0.5.14.
    """
    prefill, decode = (worker.settings for worker in pair)
    level: Level | None = None if pair[0].needs_draft_on_prefill else "note"
    if prefill.group.mtp != decode.group.mtp:
        yield Finding(
            f"MTP is {prefill.group.mtp} on prefill and {decode.group.mtp} on decode, "
            f"which is reported to lower accuracy{' on some versions' if level else ''}",
            f"To match them: --set prefill.mtp={decode.group.mtp}",
            decode.draft.topology.node.origin("decode", "mtp"),
            level,
        )
        return
    for key in dict.fromkeys(pair[0].speculative_flags + pair[1].speculative_flags):
        if message := _difference(*(EffectiveValue(key, s.text(key)) for s in (prefill, decode))):
            yield Finding(message, _SET_ONCE, _culprit(pair, key), level)


def _difference(prefill: EffectiveValue[object], decode: EffectiveValue[object]) -> str | None:
    if prefill.value == decode.value:
        return None
    first, second = (
        ("not set" if each.value is None else str(each.value))
        + (f" (forced by {each.forced_by})" if each.forced_by else "")
        for each in (prefill, decode)
    )
    return f"{prefill.name} is {first} on prefill and {second} on decode"


def _culprit(pair: Pair, key: Key) -> Origin:
    """Returns where the key was set for the role whose value was written more often."""

    def writes(worker: EffectiveSettings) -> int:
        return sum(1 + len(s.overrode) for s in worker.settings.group.settings if s.key == key)

    return max(pair, key=writes).settings.origin(key)
