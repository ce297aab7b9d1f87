"""The rules that apply under every engine. Those of one engine are in its own `rules.py`.

These rules judge `EffectiveSettings`, so they need not know any engine's flags. As in every rule,
the function's docstring is the reason that `orch explain CODE` prints.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from orchestrator.adapters.engines.settings import EffectiveSettings, EffectiveValue
from orchestrator.spec.diagnostics import Level, Origin
from orchestrator.spec.plan import Group, Key
from orchestrator.spec.plan.rules import Draft, Finding, Rule, rule

SEND_QUEUE = Key("env", "MORI_IO_QP_MAX_SEND_WR")
BNXT_SEND_QUEUE = 4351  # The deepest send queue that Broadcom's NICs allow.
SEND_QUEUE_REMEDY = (
    f"In the cluster file's env, set {SEND_QUEUE}: 4096 and MORI_IO_QP_MAX_CQE: 8192."
)
# Some requests are always in prefill, so a sweep needs up to this multiple of decode's limit to
# keep decode full.
_OVERSUBSCRIPTION_TO_FILL_DECODE = 1.5
_SET_ONCE = "Set it once, at the top of the topology."


class RolePair(NamedTuple):
    """The settings of the two roles of a disaggregated deployment."""

    prefill: EffectiveSettings
    decode: EffectiveSettings


def with_shared_rules(
    engine_rules: list[Rule], effective: Callable[[Draft, Group], EffectiveSettings]
) -> list[Rule]:
    """Return an engine's own checks of a plan together with those that all engines share.

    `effective` gives the values that a role's workers will run with. If one of the engine's rules
    has the code of a shared rule, the two become one rule that reports the findings of both.
    """

    def groups(draft: Draft) -> list[EffectiveSettings]:
        return [effective(draft, group) for group in draft.plan.groups if group.is_complete]

    def pairs(draft: Draft) -> list[RolePair]:
        roles = groups(draft)
        return [RolePair(*roles)] if len(roles) == 2 else []

    vendor_source = "github.com/ROCm/mori, github.com/ROCm/aiter"
    queue_source = "InferenceX commit 76d89d0f7"
    shared_rules = (
        rule("out-of-range", "error", "the engine's argument checks", groups)(out_of_range),
        rule("wrong-vendor", "error", vendor_source, groups)(wrong_vendor),
        rule("sweep-above-capacity", "warning", "the scheduler's source", groups)(above_capacity),
        rule("request-too-long", "error", "InferenceX commit 9bb01ec5f", groups)(request_too_long),
        rule("mtp-mislabelled", "warning", "InferenceX commit 1a57669d9", groups)(mtp_mislabelled),
        rule("send-queue-too-deep", "warning", queue_source, groups)(send_queue_too_deep),
        rule("kv-mismatch", "error", "the KV connectors' source", pairs)(kv_mismatch),
        rule("context-mismatch", "warning", "InferenceX commit 9bb01ec5f", pairs)(context_mismatch),
        rule("speculation-mismatch", "warning", "InferenceX#2305", pairs)(speculation_mismatch),
    )
    by_code = {engine_rule.code: engine_rule for engine_rule in engine_rules}
    for shared in shared_rules:
        engine_rule = by_code.get(shared.code)
        by_code[shared.code] = _combine(shared, engine_rule) if engine_rule else shared
    return list(by_code.values())


def _combine(shared: Rule, engine_rule: Rule) -> Rule:
    return replace(
        engine_rule, check=lambda draft: [*shared.check(draft), *engine_rule.check(draft)]
    )


# Rules on one group.


def out_of_range(worker: EffectiveSettings) -> Iterator[Finding]:
    """A value is outside its valid range, such as a size below 1 or a memory fraction above 1.

    The engine's parser accepts such a value, and the server fails later.
    """
    origin = worker.settings.origin
    for size in worker.sizes:
        if size.value is not None and size.value < 1:
            yield Finding(f"{size.name} is {size.value}", "Give 1 or more.", origin(size.key))
    fraction = worker.memory_fraction
    with contextlib.suppress(ValueError):  # The rule bad-flag-value reports text that is no number.
        if fraction.value and not 0 < float(fraction.value) <= 1:
            remedy = "Give a fraction, such as 0.85."
            yield Finding(f"{fraction.name} is {fraction.value}", remedy, origin(fraction.key))


def wrong_vendor(worker: EffectiveSettings) -> Iterator[Finding]:
    """The topology uses MoRI or AITER on NVIDIA GPUs.

    Both libraries run only on AMD GPUs.
    """
    cluster = worker.settings.draft.cluster.spec
    if not cluster.is_nvidia:
        return
    for backend in worker.backends:
        if (backend.value or "").lower().startswith(("mori", "aiter", "rocm")):
            message = f"{backend.name} {backend.value} needs an AMD GPU, not {cluster.gpu_arch}"
            remedy = "Use a recipe for NVIDIA, or correct gpu_arch in the cluster file."
            yield Finding(message, remedy, worker.settings.origin(backend.key))


def above_capacity(worker: EffectiveSettings) -> Iterator[Finding]:
    """The sweep's concurrency is higher than the number of requests that the workers can run at
    once.

    The other requests wait in a queue, and the results measure that wait. The finding is a note for
    a trace replay, and for up to 1.5 times the capacity if prefill workers hold some of the
    requests.
    """
    settings = worker.settings
    sweep = settings.draft.plan.sweep
    concurrency = max(sweep.concurrency, default=0)
    dp_ranks = settings.group.workers * worker.dp
    requests_per_rank = worker.requests_per_rank.value or 0
    capacity = dp_ranks * requests_per_rank
    if not (settings.generates and 0 < capacity < concurrency):
        return
    only_fills_decode = (
        settings.role == "decode" and concurrency <= _OVERSUBSCRIPTION_TO_FILL_DECODE * capacity
    )
    # The sessions of a replay pause between turns, so they do not all run at once either.
    is_harmless = only_fills_decode or sweep.has_own_lengths
    ranks_per_limit = worker.ranks_per_request_limit
    needed_limit = math.ceil(concurrency / dp_ranks) * ranks_per_limit
    yield Finding(
        f"the sweep goes to concurrency {concurrency}, but {settings.role} runs at most "
        f"{dp_ranks // ranks_per_limit} x {requests_per_rank * ranks_per_limit} requests at once",
        f"Add workers, lower --conc, or {settings.set_limit('max_running_requests', needed_limit)}",
        settings.origin(worker.requests_per_rank.key),
        "note" if is_harmless else None,
    )


def request_too_long(worker: EffectiveSettings) -> Iterator[Finding]:
    """A request's input plus output is longer than the context length or the KV cache.

    Such a request fails or is cut short.
    """
    settings = worker.settings
    sweep = settings.draft.plan.sweep
    if sweep.has_own_lengths:
        return
    total = sweep.isl + sweep.osl
    in_and_out = f"{sweep.isl} in + {sweep.osl} out"

    def check_fits(
        size: EffectiveValue[int], limit: str, *, counts_output: bool, spare_tokens: int
    ) -> Iterator[Finding]:
        tokens = total if counts_output else sweep.isl
        if 0 < (size.value or 0) < tokens + spare_tokens:
            yield Finding(
                f"the sweep's {in_and_out if counts_output else 'input'} needs "
                f"{tokens + spare_tokens} tokens, "
                f"and {settings.role}'s {size.name} is {size.value}",
                f"Shorten the requests, or {settings.set_limit(limit, tokens + 1)}",
                settings.origin(size.key),
            )

    context = worker.context_length
    counts_output = settings.generates or worker.prefill_counts_output
    yield from check_fits(context, "context_length", counts_output=counts_output, spare_tokens=0)
    if worker.kv_pool_tokens:
        yield from check_fits(
            worker.kv_pool_tokens,
            "max_total_tokens",
            counts_output=settings.generates,
            spare_tokens=1,
        )
    always_fills_context = context.value == total and sweep.range_ratio == 1
    if worker.reserves_a_token and settings.generates and always_fills_context:
        yield Finding(
            f"{in_and_out} fills {settings.role}'s {context.name}, so each answer is cut short",
            f"Raise the context length: {settings.set_limit('context_length', total + 2)}",
            settings.origin(context.key),
            "warning",
        )


def mtp_mislabelled(worker: EffectiveSettings) -> Iterator[Finding]:
    """The speculative decoding flags disagree with the group's `mtp`.

    orch labels the results with `mtp`, and uses it to turn on the chat template.
    """
    group = worker.settings.group
    tokens = worker.speculative_tokens
    if tokens and tokens.value != group.mtp:
        message = f"{group.role} has mtp {group.mtp}, but its flags speculate {tokens.value} tokens"
        remedy = f"Set {group.role}.mtp, and leave {tokens.name} to orch."
        yield Finding(message, remedy, worker.settings.origin(tokens.key))


def send_queue_too_deep(worker: EffectiveSettings) -> Iterator[Finding]:
    """The RDMA send queue is deeper than Broadcom's bnxt_re NICs allow, which is about 4351
    entries.

    `orch plan` recognizes these NICs by their names, and `orch doctor` by their driver.
    """
    settings = worker.settings
    words = (*settings.draft.cluster.spec.rdma_devices, *settings.ranks[0].argv)
    depth = settings.number(SEND_QUEUE) or 0
    if depth > BNXT_SEND_QUEUE and any("bnxt" in word for word in words):
        message = f"{SEND_QUEUE} is {depth}, and bnxt_re allows about {BNXT_SEND_QUEUE}"
        yield Finding(message, SEND_QUEUE_REMEDY, settings.origin(SEND_QUEUE))


# Rules that compare prefill with decode.


def kv_mismatch(pair: RolePair) -> Iterator[Finding]:
    """Prefill and decode differ in page size, KV cache dtype or transfer backend, so every request
    would fail.

    Set each value on both roles, because a default can depend on the model. Only vLLM's NIXL
    connector converts between some page sizes, so with it unequal page sizes are a warning.
    """
    for prefill, decode in zip(pair.prefill.kv_format, pair.decode.kv_format, strict=True):
        if message := _describe_difference(prefill, decode):
            may_agree = prefill.engine_chooses or decode.engine_chooses
            may_work = may_agree or prefill.key == pair.prefill.convertible_key
            remedy = _kv_mismatch_remedy(prefill, decode)
            origin = _origin_of_difference(pair, prefill.key)
            yield Finding(message, remedy, origin, "warning" if may_work else None)


def _kv_mismatch_remedy(prefill: EffectiveValue[object], decode: EffectiveValue[object]) -> str:
    if prefill.forced_by and decode.forced_by:
        return "Use attention backends that support the same page size."
    for setting in (decode, prefill):
        if setting.forced_by:
            return f"Give the other role {setting.key} {setting.value}."
    return _SET_ONCE


def context_mismatch(pair: RolePair) -> Iterator[Finding]:
    """Prefill and decode have different context lengths.

    A request that only one role refuses wastes the other role's work, and may hang if prefill has
    the shorter context. The finding is a note if decode has the shorter context and the sweep fits
    in it.
    """
    prefill = pair.prefill.context_length
    decode = pair.decode.context_length
    message = _describe_difference(prefill, decode)
    if not (message and pair.prefill.prefill_counts_output):
        return
    shortest = min(length for length in (prefill.value, decode.value) if length is not None)
    sweep = pair.prefill.settings.draft.plan.sweep
    has_known_lengths = sweep.concurrency and not sweep.has_own_lengths
    sweep_fits = has_known_lengths and sweep.isl + sweep.osl <= shortest
    yield Finding(
        f"{message}: longer requests hang or fail",
        f"To match them: --set limits.context_length={shortest}",
        _origin_of_difference(pair, prefill.key),
        "note" if sweep_fits and decode.value == shortest else None,
    )


def speculation_mismatch(pair: RolePair) -> Iterator[Finding]:
    """Prefill and decode have different speculative decoding settings.

    Decode gets the draft model's KV cache only if prefill computes it. Without that cache, the
    transfer fails or accuracy drops: GSM8K fell from 0.96 to 0.88 on SGLang 0.5.14.
    """
    prefill = pair.prefill.settings
    decode = pair.decode.settings
    level: Level | None = None if pair.prefill.needs_draft_on_prefill else "note"
    if prefill.group.mtp != decode.group.mtp:
        yield Finding(
            f"MTP is {prefill.group.mtp} on prefill and {decode.group.mtp} on decode, "
            f"which is reported to lower accuracy{' on some versions' if level else ''}",
            f"To match them: --set prefill.mtp={decode.group.mtp}",
            decode.draft.topology.node.origin("decode", "mtp"),
            level,
        )
        return
    for key in dict.fromkeys(pair.prefill.speculative_flags + pair.decode.speculative_flags):
        if message := _describe_difference(prefill.effective_text(key), decode.effective_text(key)):
            yield Finding(message, _SET_ONCE, _origin_of_difference(pair, key), level)


def _describe_difference(
    prefill: EffectiveValue[object], decode: EffectiveValue[object]
) -> str | None:
    """Return a sentence that gives a setting's value on each role, or None if they are equal."""
    if prefill.value == decode.value:
        return None
    return f"{prefill.name} is {_show(prefill)} on prefill and {_show(decode)} on decode"


def _show(setting: EffectiveValue[object]) -> str:
    text = "not set" if setting.value is None else str(setting.value)
    return f"{text} (forced by {setting.forced_by})" if setting.forced_by else text


def _origin_of_difference(pair: RolePair, key: Key) -> Origin:
    """Return the file and line to blame for a setting that differs between prefill and decode.

    The blame goes to the role whose setting was assigned more times, since that role probably
    overrides a value that the two had in common.
    """

    def times_written(worker: EffectiveSettings) -> int:
        settings = worker.settings.group.settings
        return sum(1 + len(setting.overrode) for setting in settings if setting.key == key)

    return max(pair, key=times_written).settings.origin(key)
