"""These rules check MoRI's dtypes and buffers. The bounds apply only with MoRI all-to-all."""

from collections.abc import Iterator
from typing import get_args

from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.settings import (
    SglangSettings,
    each_complete_group,
    each_group,
)
from orchestrator.spec.diagnostics import suggest
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Draft, Finding, rule
from orchestrator.spec.schema.settings import CombineDtype, DispatchDtype
from orchestrator.spec.schema.validation import describe
from orchestrator.spec.schema.values import version_key

_DISPATCHER = "layers/moe/token_dispatcher/moriep.py"
_LOWEST_SOUND_DISPATCH = 256
_LARGE_GPU_CHUNK = 16384
_INTRA_NODE_RANKS = 8


def each_mori_group(draft: Draft) -> list[SglangSettings]:
    return [worker for worker in each_complete_group(draft) if worker.has_mori_a2a]


def all_mori_groups(draft: Draft) -> list[list[SglangSettings]]:
    return [each_mori_group(draft)]


@rule("unknown-dtype", "error", "InferenceX#1566", each_group)
def unknown_dtype(worker: SglangSettings) -> Iterator[Finding]:
    """SGLang takes a dtype that it does not know, or an empty one, for auto, and says nothing."""
    version = worker.draft.plan.engine_version
    for key, phase, dtypes, newest in (
        (names.COMBINE_DTYPE, "combine", get_args(CombineDtype), "fp4"),
        (names.DISPATCH_DTYPE, "dispatch", get_args(DispatchDtype), "mxfp8"),
    ):
        known = [d for d in dtypes if d != newest or version_key(version) > (0, 5, 12)]
        if (given := worker.text(key)) is not None and given.lower() not in known:
            choice = (
                f"Use one of: {', '.join(known)}." if given in dtypes else suggest(given, known)
            )
            yield Finding(
                f"{describe(given)} is not a MoRI {phase} dtype in SGLang {version}",
                f'It would silently run as "auto". {choice}',
                worker.origin(key),
            )


@rule("old-dtype-switch", "warning", "InferenceX commit 1d619ad0e", each_group)
def old_dtype_switch(worker: SglangSettings) -> Iterator[Finding]:
    """The older fp8 combine switch failed GSM8K at a concurrency of 4096.

    These switches are also ignored whenever the dtype itself is set.
    """
    for suffix, typed in (
        ("FP8_COMB", "combine"),
        ("FP8_DISP", "dispatch"),
        ("FP4_DISP", "dispatch"),
    ):
        if worker.has(key := Key("env", f"SGLANG_MORI_{suffix}")):
            remedy = f"Remove it, set {typed}_dtype, and check accuracy at peak concurrency."
            yield Finding(f"{key} is deprecated", remedy, worker.origin(key))


@rule("blockwise-combine", "warning", "ROCm/mori, ops/dispatch_combine.py", each_mori_group)
def blockwise_combine(worker: SglangSettings) -> Iterator[Finding]:
    """MoRI's blockwise fp8 combine, which auto picks for FP4 weights, fails between nodes.

    Older releases also refuse it in the low-latency kernel that SDMA selects.
    """
    dtype = (worker.text(names.COMBINE_DTYPE) or "auto").lower()
    plan = worker.draft.plan
    is_fp4 = "fp4" in f"{plan.model.name} {plan.labels.precision}".lower()
    if not (dtype == "fp8" or (dtype == "auto" and is_fp4)):
        return
    if worker.ep > _INTRA_NODE_RANKS or worker.group.nodes > 1:
        where = f"across {worker.group.nodes} nodes" if worker.group.nodes > 1 else "above 8 ranks"
    elif worker.is_true("MORI_ENABLE_SDMA"):
        where = "with SDMA"
    elif worker.text(Key("flag", "deepep-mode")) == "low_latency":
        where = "in low-latency mode"
    else:
        return
    yield Finding(
        f"{worker.role} {worker.group.parallel} combines in blockwise fp8 {where}, "
        "which MoRI may refuse",
        f"Use --set {worker.role}.combine_dtype=fp8_direct_cast, or bf16.",
        worker.origin(names.COMBINE_DTYPE),
    )


@rule("chunk-above-dispatch", "error", "sglang#17953", each_mori_group)
def chunk_above_dispatch(worker: SglangSettings) -> Iterator[Finding]:
    """A rank dispatches its whole prefill chunk at once, and SGLang stops if it does not fit."""
    chunk, room = worker.chunk_per_rank, worker.dispatch_tokens
    if chunk and chunk > room:
        yield Finding(
            f"{worker.role}'s chunk is {worker.number(names.CHUNKED_PREFILL_SIZE)} / {worker.dp} = "
            f"{chunk} tokens per rank, and MoRI dispatches at most {room}",
            f"Use a chunk of {room * worker.dp}, or {worker.set_limit('dispatch_tokens', chunk)}",
            worker.origin(names.CHUNKED_PREFILL_SIZE, names.DISPATCH_TOKENS),
        )
    is_default = worker.role != "decode" and not worker.has(names.CHUNKED_PREFILL_SIZE)
    if is_default and _LARGE_GPU_CHUNK // worker.dp > room:
        yield Finding(
            f"{worker.role} has no chunk size, so a GPU of 160 GB or more gets "
            f"{_LARGE_GPU_CHUNK // worker.dp} tokens per rank, and MoRI dispatches at most {room}",
            f"Give one: {worker.set_limit('chunked_prefill_size', room * worker.dp)}",
            worker.origin(names.CHUNKED_PREFILL_SIZE, names.DISPATCH_TOKENS),
            None if worker.draft.cluster.spec.gpu_arch in ("gfx942", "gfx950") else "warning",
        )


@rule("step-above-dispatch", "error", _DISPATCHER, each_mori_group)
def step_above_dispatch(worker: SglangSettings) -> Iterator[Finding]:
    """A decode step that overflows MoRI's send buffer corrupts memory. SGLang does not check."""
    requests, room = worker.requests_per_rank, worker.dispatch_tokens
    if worker.has(names.TWO_BATCH_OVERLAP) and worker.has_graphs:
        requests += requests % 2  # SGLang pads the graph to an even size.
    if worker.generates and (needed := requests * worker.draft_tokens) > room:
        yield Finding(
            f"{worker.role} steps {requests} requests x {worker.draft_tokens} tokens = {needed} "
            f"per rank, and MoRI dispatches at most {room}",
            f"Run fewer requests, or {worker.set_limit('dispatch_tokens', needed)}",
            worker.origin(
                names.DISPATCH_TOKENS,
                names.MAX_RUNNING_REQUESTS,
                names.SPECULATIVE_STEPS,
                names.TWO_BATCH_OVERLAP,
            ),
        )


@rule("small-decode-dispatch", "warning", "sglang#27194, InferenceX#1696", each_mori_group)
def small_decode_dispatch(worker: SglangSettings) -> Iterator[Finding]:
    """Small dispatch buffers gave fluent, wrong and slightly faster output.

    GSM8K was 0.00 at 32 and 64 tokens, and 0.94 from 256, with MTP 3 on 0.5.12.post1. Whether later
    images have the fault is disputed.
    """
    if worker.generates and 0 < (tokens := worker.dispatch_tokens) < _LOWEST_SOUND_DISPATCH:
        yield Finding(
            f"{tokens} dispatch tokens on {worker.role}: under 256 is reported to give wrong text",
            f"To avoid it: {worker.set_limit('dispatch_tokens', _LOWEST_SOUND_DISPATCH)}",
            worker.origin(names.DISPATCH_TOKENS),
        )


@rule("moe-cap-drops-tokens", "warning", "layers/moe/ep_moe/layer.py", all_mori_groups)
def moe_cap_drops_tokens(workers: list[SglangSettings]) -> Iterator[Finding]:
    """Tokens past the MoE input cap skip the experts, with no error and no log line."""
    short, origin = [], None
    for worker in workers:
        decoded = worker.requests_per_rank * worker.draft_tokens if worker.generates else 0
        step = max(decoded, worker.chunk_per_rank or 0) * worker.dp
        step = step or worker.dispatch_tokens * worker.ep
        if 0 < (cap := worker.number(names.MOE_INPUT_CAP) or 0) < step:
            short.append(f"{worker.role} {cap} of {step}")
            origin = worker.origin(names.MOE_INPUT_CAP)
    if short:
        message = f"the MoE cap can drop tokens in a step ({', '.join(short)})"
        yield Finding(message, "To remove it: --set limits.moe_max_input_tokens=null", origin)
