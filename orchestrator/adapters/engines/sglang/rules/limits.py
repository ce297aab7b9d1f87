"""These rules check a worker's limits against each other."""

from collections.abc import Iterator

from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.settings import (
    AITER_MEMORY_SCALE,
    AITER_SHORT_CONTEXT,
    HONOR_FRACTION,
    SglangSettings,
    each_complete_group,
)
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Draft, Finding, rule, whole

_KV_CACHE_SOURCE = "model_executor/model_runner_kv_cache_mixin.py"
_SAFE_UNPERSISTED_REQUESTS = 128
_SLIGHT_LOSS = 0.02


@rule("out-of-range", "error", "server_args.py", each_complete_group)
def out_of_range(worker: SglangSettings) -> Iterator[Finding]:
    """The parser takes these values, and the server then fails on them."""
    for key, least in ((Key("flag", "base-gpu-id"), 0), (names.CHUNKED_PREFILL_SIZE, worker.dp)):
        number = worker.number(key)
        # A chunk size of -1 is valid, and turns chunking off.
        if number is not None and number < least and (number > 0 or not least):
            yield Finding(f"{key} is {number}", f"Give {least} or more.", worker.origin(key))
    key = Key("flag", "moe-dense-tp-size")
    if worker.number(key) not in (None, 1, worker.group.gpus if worker.is_v1 else 1):
        yield Finding(f"{key} is {worker.number(key)}", "Give 1, or remove it.", worker.origin(key))
    if ":" in (name := worker.text(names.SERVED_NAME) or "") and "://" not in name:
        remedy = "SGLang keeps the colon for LoRA adapters. Set the flag served-model-name."
        yield Finding(
            f'the served name "{name}" has a colon', remedy, worker.origin(names.SERVED_NAME)
        )


@rule("no-requests-per-rank", "error", "managers/tp_worker.py", each_complete_group)
def no_requests_per_rank(worker: SglangSettings) -> Iterator[Finding]:
    """Each DP rank gets the floor of its share of the running requests, and stops if that is 0."""
    if worker.requests_per_rank < 1:
        yield Finding(
            f"{worker.role}'s {worker.text(names.MAX_RUNNING_REQUESTS) or 48} running requests "
            f"leave none for each of its {worker.dp} ranks",
            f"Give at least {worker.dp}: {worker.set_limit('max_running_requests', worker.dp)}",
            worker.origin(names.MAX_RUNNING_REQUESTS),
        )


@rule("requests-floored", "warning", _KV_CACHE_SOURCE, each_complete_group)
def requests_floored(worker: SglangSettings) -> Iterator[Finding]:
    """Each DP rank gets the floor of its share of the running requests, and the rest are lost."""
    requests, dp = worker.number(names.MAX_RUNNING_REQUESTS) or 0, worker.dp
    if requests > dp and requests % dp:
        yield Finding(
            f"{worker.role} runs {requests // dp * dp} requests, not {requests}, on {dp} ranks",
            f"Round it up: {worker.set_limit('max_running_requests', requests // dp * dp + dp)}",
            worker.origin(names.MAX_RUNNING_REQUESTS),
            "note" if requests % dp < requests * _SLIGHT_LOSS else None,
        )


@rule("chunk-not-paged", "error", "server_args.py", each_complete_group)
def chunk_not_paged(worker: SglangSettings) -> Iterator[Finding]:
    """Each rank's prefill chunk must be a whole number of KV pages."""
    chunk, page = worker.chunk_per_rank, worker.page_size.value or 1
    if chunk and page > 0 and chunk % page:
        fitting = max(chunk // page, 1) * page * worker.dp
        yield Finding(
            f"{worker.role}'s chunk of {chunk} tokens per rank is no multiple of page size {page}",
            f"Change the page size, or {worker.set_limit('chunked_prefill_size', fitting)}",
            worker.origin(names.CHUNKED_PREFILL_SIZE, names.PAGE_SIZE),
        )


@rule("no-graph-sizes", "error", "model_executor/cuda_graph_runner.py", each_complete_group)
def no_graph_sizes(worker: SglangSettings) -> Iterator[Finding]:
    """Two-batch overlap keeps only the even graph sizes, and SGLang stops if none is left."""
    key, sizes = worker.graph_key, worker.graph_sizes
    if not (sizes and worker.has(names.TWO_BATCH_OVERLAP) and worker.has_graphs):
        return
    # Given a size above the rank's requests, SGLang adds the request count, made even.
    if all(size % 2 for size in sizes) and max(sizes) <= worker.requests_per_rank:
        message = f"{worker.role} has two-batch overlap, and no even size in {key}"
        yield Finding(message, "Add one, such as 2.", worker.origin(key, names.TWO_BATCH_OVERLAP))


@rule("mla-not-persistent", "warning", "InferenceX commit 4361ee667", each_complete_group)
def mla_not_persistent(worker: SglangSettings) -> Iterator[Finding]:
    """With graphs and without persistent MLA, large batches were decoded wrongly.

    GSM8K was 0.953 at 128 requests per rank, and 0.036 at 165.
    """
    variable, requests = "SGLANG_AITER_MLA_PERSIST", worker.requests_per_rank
    if worker.generates and worker.has_graphs and not worker.is_true(variable, default=True):
        yield Finding(
            f"{variable}=0 with graphs is reported to corrupt the text above "
            f"{_SAFE_UNPERSISTED_REQUESTS} requests per rank, and {worker.role} runs {requests}",
            f"Remove it: --set env.{variable}=null",
            worker.origin(Key("env", variable)),
            None if requests > _SAFE_UNPERSISTED_REQUESTS else "note",
        )


@rule("memory-fraction-cut", "note", "server_args.py, arg_groups/memory_hook.py", whole)
def memory_fraction_cut(draft: Draft) -> Iterator[Finding]:
    """Under aiter attention, SGLang keeps workspace out of its static memory without saying so.

    The KV cache is then far smaller than the flag suggests.
    """
    if not (cut := [w for w in each_complete_group(draft) if w.memory_fraction.forced_by]):
        return
    key, has_context = names.MEMORY_FRACTION, all(w.has(names.CONTEXT_LENGTH) for w in cut)
    changes = ", ".join(f"{w.role} {w.text(key)} to {w.memory_fraction.value}" for w in cut)
    when = "" if has_context else f", if the context is over {AITER_SHORT_CONTEXT}"
    opt_out = f" {HONOR_FRACTION}=1 turns that off." if cut[0].is_v1 else ""
    yield Finding(
        f"aiter attention scales {key} by {AITER_MEMORY_SCALE} ({changes}){when}",
        f"Size the KV cache by the lower figure.{opt_out}",
        cut[0].origin(key),
    )
