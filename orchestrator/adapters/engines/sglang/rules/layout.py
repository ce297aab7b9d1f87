"""These rules check that the parallel sizes and features of one worker agree."""

from collections.abc import Iterator

from orchestrator.adapters.engines.settings import GPU_MASKS
from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.settings import SglangSettings, each_complete_group
from orchestrator.spec.diagnostics import nearest
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Finding, rule

_PP_SIZE = Key("flag", "pp-size")
_FIRST_GPU = Key("flag", "base-gpu-id")
_GPU_STEP = Key("flag", "gpu-id-step")
_AT_ODDS = (
    ("enable-hierarchical-cache", "disable-radix-cache"),
    ("enforce-shared-experts-fusion", "enable-two-batch-overlap"),
    ("disaggregation-decode-enable-radix-cache", "speculative-algorithm"),
)
_ALGORITHMS = ("NEXTN", "EAGLE", "EAGLE3", "FROZEN_KV_MTP", "STANDALONE", "NGRAM", "DFLASH")
_LOG_LEVELS = ("critical", "error", "warning", "info", "debug")
_SIZES = (names.DP_SIZE, names.ATTENTION_DP_SIZE, names.DP_ATTENTION, names.EP_SIZE)


@rule("too-few-gpus", "error", "entrypoints/engine.py", each_complete_group)
def too_few_gpus(worker: SglangSettings) -> Iterator[Finding]:
    """A worker uses tp x pp x replicas GPUs, counted from its first among those that it can see."""
    group = worker.group
    stages = max(worker.number(_PP_SIZE) or 1, 1)
    tensor = group.shape.stage_gpus
    if (needed := tensor * stages * worker.replicas) > group.gpus:
        yield Finding(
            f"{worker.role} needs {needed} GPUs ({tensor} tensor x {stages} pipeline x "
            f"{worker.replicas} replicas), and {group.parallel} gives it {group.gpus}",
            "For replicas, use workers. For the rest, use parallel: DEP8, or {tp: 8, pp: 2}.",
            worker.origin(_PP_SIZE, *_SIZES),
        )
    used = max(process.gpus[-1] + 1 for process in worker.ranks)
    if (first := worker.number(_FIRST_GPU)) is not None:
        used = first + group.gpus // group.nodes
    used += (max(worker.number(_GPU_STEP) or 1, 1) - 1) * (group.gpus // group.nodes - 1)
    per_node = worker.draft.cluster.spec.gpus_per_node
    visible = dict.fromkeys(filter(worker.has, (_FIRST_GPU, _GPU_STEP)), per_node)
    for mask in GPU_MASKS:
        if worker.has(mask) and worker.text(Key("flag", "device")) != "cpu":
            visible[mask] = len(set((worker.text(mask) or "").replace(",", " ").split()))
    for key, count in visible.items():
        if used > count:
            message = f"{worker.role} uses GPUs up to number {used - 1}, and a node shows {count}"
            yield Finding(message, f"Remove {key}.", worker.origin(key))


@rule("packing-clash", "error", "server_args.py (PortArgs)", each_complete_group)
def packing_clash(worker: SglangSettings) -> Iterator[Finding]:
    """A flag has one value for a whole group, so workers on one host would share a GPU or port."""
    plan, port = worker.draft.plan, Key("flag", "nccl-port")
    hosts = [found for found in plan.on_host.values() if any(p.role == worker.role for p in found)]
    if any(sum(process.kind == "rank" for process in found) > 1 for found in hosts):
        for key in filter(worker.has, (_FIRST_GPU, port)):
            message = f"{key} is fixed, and {worker.role} workers share a host"
            yield Finding(message, "Remove it: each worker gets its own.", worker.origin(key))
    elif any(worker.number(port) in p.ports.values() for found in hosts for p in found):
        message = f"{port} {worker.number(port)} is a port that the deployment already uses"
        yield Finding(message, "Remove it, and SGLang picks a free one.", worker.origin(port))


@rule("uneven-parallel", "error", "server_args.py", each_complete_group)
def uneven_parallel(worker: SglangSettings) -> Iterator[Finding]:
    """Attention ranks and expert ranks each divide the worker's GPUs among them."""
    gpus = worker.group.shape.stage_gpus
    for kind, size in (("DP attention", worker.dp), ("expert", worker.ep)):
        if gpus % size:
            message = f"{worker.role}'s {gpus} GPUs do not divide into {size} {kind} ranks"
            yield Finding(message, f"Use a divisor of {gpus}.", worker.origin(*_SIZES))


@rule("layout-changed", "warning", "InferenceX commit 1a57669d9", each_complete_group)
def layout_changed(worker: SglangSettings) -> Iterator[Finding]:
    """Results are labelled with `parallel`, and a DEP8 result has been published as TP8.

    An all-to-all backend turns expert parallelism on without a word.
    """
    group = worker.group
    if (worker.dp, worker.ep) != (group.shape.dp, group.shape.ep):
        yield Finding(
            f"{worker.role} is labelled {group.parallel}, but runs with DP attention {worker.dp} "
            f"and expert parallelism {worker.ep}",
            "Change parallel instead of the flags.",
            worker.origin(*_SIZES, names.A2A_BACKEND),
        )


@rule("needs-other-flag", "error", "server_args.py", each_complete_group)
def needs_other_flag(worker: SglangSettings) -> Iterator[Finding]:
    """SGLang refuses these features without the one that they build on."""
    lm_head, group = Key("flag", "enable-dp-lm-head"), worker.group
    # Before 1.0, a DP size of 1 turns the DP LM head off by itself.
    if worker.has(lm_head) and worker.dp == 1 and (worker.is_v1 or worker.replicas > 1):
        message = f"{lm_head} needs DP attention, and {worker.role} has none"
        yield Finding(message, "Remove it, or use DEP or DTP.", worker.origin(lm_head, *_SIZES))
    if worker.has(names.TWO_BATCH_OVERLAP) and not worker.has_a2a:
        yield Finding(
            f"{names.TWO_BATCH_OVERLAP} needs an all-to-all backend, "
            f"and {worker.role} {group.parallel} has none",
            "Remove it, or use DEP.",
            worker.origin(names.TWO_BATCH_OVERLAP, names.A2A_BACKEND),
        )
    if group.mtp and not worker.has(names.SPECULATIVE_ALGORITHM):
        yield Finding(
            f"{worker.role} has mtp {group.mtp}, which does nothing without an algorithm",
            "Add flags: {speculative-algorithm: NEXTN}, or whichever the model has.",
            worker.origin(names.SPECULATIVE_ALGORITHM),
        )


@rule("refused-later", "error", "server_args.py", each_complete_group)
def refused_later(worker: SglangSettings) -> Iterator[Finding]:
    """SGLang's parser takes these flags, and its server then stops on them."""
    for pair in ([Key("flag", name) for name in pair] for pair in _AT_ODDS):
        if all(map(worker.has, pair)):
            message = f"{worker.role} has both {pair[0]} and {pair[1]}"
            yield Finding(message, "Remove one of them.", worker.origin(*pair))
    backend = worker.text(key := names.TRANSFER_BACKEND)
    if backend == "fake" and worker.role == "prefill":
        yield Finding(f"prefill cannot have {key} fake", "Name a real one.", worker.origin(key))
    if backend == "mori" and worker.has(key := Key("flag", _AT_ODDS[2][0])) and not worker.is_v1:
        yield Finding(f"{key} does not work with MoRI", "Remove it.", worker.origin(key))
    for key, known in (
        (names.SPECULATIVE_ALGORITHM, _ALGORITHMS),
        (Key("flag", "log-level"), _LOG_LEVELS),
    ):
        given = (worker.text(key) or known[0]).lower()
        # Later versions and plugins add algorithms, so only a near miss is sure to be wrong.
        if given not in map(str.lower, known) and (meant := nearest(given, known, cutoff=0.8)):
            message = f'SGLang has no {key} "{worker.text(key)}"'
            yield Finding(message, f'Did you mean "{meant}"?', worker.origin(key))


@rule("ignored-flag", "warning", "server_args.py", each_complete_group)
def ignored_flag(worker: SglangSettings) -> Iterator[Finding]:
    """SGLang rewrites these flags without stopping, so the launch line is not what runs."""
    lm_head, given = Key("flag", "enable-dp-lm-head"), worker.number(names.DRAFT_TOKENS)
    if worker.has(lm_head) and worker.dp == worker.replicas == 1 and not worker.is_v1:
        message = f"{worker.role} has no DP attention, so SGLang turns {lm_head} off"
        yield Finding(message, "Remove it, or use DEP or DTP.", worker.origin(lm_head))
    if (page := worker.page_size).forced_by and worker.has(page.key):
        message = f"{page.forced_by} makes {worker.role}'s {page.key} {page.value}"
        yield Finding(message, f"Give {page.value}.", worker.origin(page.key))
    if worker.has(names.SPECULATIVE_ALGORITHM) and given not in (None, worker.draft_tokens):
        yield Finding(
            f"with top-k 1, {worker.role} drafts {worker.draft_tokens} tokens and not {given}",
            f"Set {worker.role}.mtp, which gives both the steps and the draft tokens.",
            worker.origin(names.DRAFT_TOKENS, names.SPECULATIVE_STEPS),
        )
