"""These rules apply only to TensorRT-LLM. A source lies under tensorrt_llm/ in its repository."""

from collections.abc import Iterator

from orchestrator.adapters.engines.settings import GroupSettings, each_complete_group
from orchestrator.adapters.engines.trtllm.settings import (
    BATCH,
    CHUNKING,
    CONTEXT,
    KEYS,
    SECTIONS,
    STEP_TOKENS,
    TRANSCEIVER,
    config_of,
    draft_tokens,
    field,
)
from orchestrator.spec.diagnostics import nearest
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Finding, rule
from orchestrator.spec.schema.values import UNKNOWN_VERSION, version_key

_ARGUMENTS = "llmapi/llm_args.py"
_GRAPHS = Key("config", "cuda_graph_config")
_NO_OVERLAP = Key("config", "disable_overlap_scheduler")
_DEFAULT_STEP_TOKENS = 8192


@rule("unknown-config-key", "warning", _ARGUMENTS, each_complete_group)
def unknown_config_key(worker: GroupSettings) -> Iterator[Finding]:
    """TensorRT-LLM stops at a key that it lacks. Preflight asks the image about the rest."""
    for name in (name for name in worker.group.config if name not in KEYS):
        origin = worker.origin(Key("config", name))
        if name in SECTIONS:
            message = f"{name} is a field of {SECTIONS[name]}, and no key of its own"
            yield Finding(message, "Check the indentation.", origin, "error")
        elif meant := nearest(name, KEYS, cutoff=0.85):
            yield Finding(
                f"TensorRT-LLM is not known to have {name}", f'Did you mean "{meant}"?', origin
            )
    for name, section in SECTIONS.items():
        fields = worker.group.config.get(section)
        for given in fields if isinstance(fields, dict) and name not in fields else ():
            if nearest(str(given), [name], cutoff=0.95):
                message = f"TensorRT-LLM is not known to have {section}.{given}"
                yield Finding(
                    message, f'Did you mean "{name}"?', worker.origin(Key("config", section))
                )


@rule("bad-config-value", "error", _ARGUMENTS, each_complete_group)
def bad_config_value(worker: GroupSettings) -> Iterator[Finding]:
    """Its config is checked only once every rank has started."""
    for key in (BATCH, CONTEXT, STEP_TOKENS):
        value = worker.group.config.get(key.name)
        if value is not None and not str(value).lstrip("-").isdecimal():
            yield Finding(
                f"{key} is {worker.text(key)}", "Give a whole number.", worker.origin(key)
            )
    sizes = field(worker.group, _GRAPHS, "batch_sizes").value
    if sizes is not None and not isinstance(sizes, list):
        yield Finding(
            f"{_GRAPHS}.batch_sizes is no list", "Write [1, 2, 4].", worker.origin(_GRAPHS)
        )


@rule("uneven-parallel", "error", "mapping.py", each_complete_group)
def uneven_parallel(worker: GroupSettings) -> Iterator[Finding]:
    """Attention is either all tensor parallel or all data parallel, and experts divide a stage."""
    group, shape = worker.group, worker.group.shape
    origin = worker.draft.topology.node.origin(group.role, "parallel")
    if shape.tp > 1 and shape.dp > 1:
        yield Finding("TensorRT-LLM cannot mix tp and dp in attention", "Give one of them.", origin)
    if shape.stage_gpus % shape.ep:
        message = (
            f"{group.role}'s {shape.stage_gpus} GPUs do not divide into {shape.ep} expert ranks"
        )
        yield Finding(message, f"Use a divisor of {shape.stage_gpus}.", origin)


@rule("no-transceiver", "error", "_torch/pyexecutor/kv_cache_transceiver.py", each_complete_group)
def no_transceiver(worker: GroupSettings) -> Iterator[Finding]:
    """Without a backend for the KV transfer, a worker loads and then fails every request."""
    if worker.role != "server" and not field(worker.group, TRANSCEIVER, "backend").value:
        message = f"{worker.role}'s {TRANSCEIVER} names no backend"
        yield Finding(message, "Add backend: DEFAULT, UCX or NIXL.", worker.origin(TRANSCEIVER))


@rule("step-too-small", "error", "llmapi/llm.py", each_complete_group)
def step_too_small(worker: GroupSettings) -> Iterator[Finding]:
    """A step must hold a whole prompt unless it is chunked, and a token for each one drafted."""
    config, sweep = config_of(worker.group), worker.draft.plan.sweep
    room = worker.number(STEP_TOKENS) or _DEFAULT_STEP_TOKENS
    is_whole = (
        worker.role != "decode" and not config.get(CHUNKING.name) and not sweep.has_own_lengths
    )
    if is_whole and sweep.concurrency and 0 < room < sweep.isl:
        yield Finding(
            f"{worker.role}'s {STEP_TOKENS} is {room}, so it refuses prompts of {sweep.isl} tokens",
            f"Set {CHUNKING}, or {worker.set_limit('chunked_prefill_size', sweep.isl)}",
            worker.origin(STEP_TOKENS, CHUNKING),
        )
    each, ranks = draft_tokens(config) + 1, worker.group.workers * worker.group.shape.dp
    share = -(-max(sweep.concurrency, default=0) // ranks)
    if worker.generates and 0 < room < (needed := min(worker.number(BATCH) or 0, share) * each):
        yield Finding(
            f"{worker.role}'s {STEP_TOKENS} {room} lets a rank step {room // each} requests, "
            f"and the sweep gives it {needed // each}",
            f"To run them together: {worker.set_limit('chunked_prefill_size', needed)}",
            worker.origin(STEP_TOKENS),
            "warning",
        )


@rule("prefill-overlaps", "warning", "executor/base_worker.py", each_complete_group)
def prefill_overlaps(worker: GroupSettings) -> Iterator[Finding]:
    """Before 1.3, a prefill worker with its overlap scheduler on refuses every request."""
    plan = worker.draft.plan
    # Dynamo has pinned 1.3 since its 0.9.
    versions = (
        (plan.engine_version, (1, 3)),
        (plan.frontend_spec.version or UNKNOWN_VERSION, (0, 9)),
    )
    known = [version_key(given) < first for given, first in versions if given != UNKNOWN_VERSION]
    if (
        worker.role == "prefill"
        and any(known[:1])
        and not worker.group.config.get(_NO_OVERLAP.name)
    ):
        message = "this TensorRT-LLM may refuse to prefill with its overlap scheduler on"
        yield Finding(message, f"Give prefill {_NO_OVERLAP}: true.", worker.origin(_NO_OVERLAP))


@rule("flag-and-config", "warning", "commands/serve.py", each_complete_group)
def flag_and_config(worker: GroupSettings) -> Iterator[Finding]:
    """Which of the two wins depends on the release and the front end, and rules read the config."""
    for key in (key for key in worker.group.active if key.kind == "flag"):
        twin = Key("config", key.name.replace("-", "_"))
        stated = worker.group.config.get(twin.name)
        if type(stated) is int and str(stated) != worker.text(key):
            message = f"{key} is {worker.text(key)}, and {twin} is {stated}"
            yield Finding(message, "Keep the one in config.", worker.origin(key))


@rule("wrong-vendor", "error", "README.md", each_complete_group)
def wrong_vendor(worker: GroupSettings) -> Iterator[Finding]:
    """TensorRT-LLM is built on CUDA. The cluster file may be that of another site."""
    if (arch := worker.draft.cluster.spec.gpu_arch or "").startswith("gfx"):
        message, origin = (
            f"TensorRT-LLM needs an NVIDIA GPU, not {arch}",
            worker.draft.topology.node.origin("engine"),
        )
        yield Finding(message, "Use another engine or cluster.", origin, "warning")
