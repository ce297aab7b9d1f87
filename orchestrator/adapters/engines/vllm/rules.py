"""These rules apply only to vLLM. A source that is a path lies under vllm/ in its repository."""

from collections.abc import Iterator

from orchestrator.adapters.engines.settings import GroupSettings, each_complete_group
from orchestrator.adapters.engines.vllm.connectors import (
    KV_TRANSFER_CONFIG,
    MORIIO,
    MORIIO_OPTIONS,
    connector_of,
    extras_of,
)
from orchestrator.adapters.engines.vllm.data_parallel import (
    EXTERNAL_BALANCING,
    HYBRID_BALANCING,
    is_balanced_outside,
    replicas_on_a_node,
)
from orchestrator.adapters.engines.vllm.dialect import SEQUENCES, STEP_TOKENS
from orchestrator.spec.diagnostics import nearest
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Finding, rule
from orchestrator.spec.schema.values import version_key


@rule("uneven-parallel", "error", "config/parallel.py", each_complete_group)
def uneven_parallel(worker: GroupSettings) -> Iterator[Finding]:
    """vLLM divides the experts among all the GPUs of a stage, and puts whole DP ranks on a node."""
    group, shape = worker.group, worker.group.shape
    origin = worker.draft.topology.node.origin(group.role, "parallel")
    if shape.ep not in (1, shape.stage_gpus):
        message = (
            f"vLLM's expert parallelism is tp x dp, which is {shape.stage_gpus}, not {shape.ep}"
        )
        yield Finding(message, f"Give ep {shape.stage_gpus}, or leave it out.", origin)
    if shape.dp % group.nodes and group.nodes % shape.dp:
        message = f"{shape.dp} DP ranks do not divide evenly over {group.nodes} nodes"
        yield Finding(message, "Make tp x pp a divisor or a multiple of gpus_per_node.", origin)
    elif is_balanced_outside(group) and not replicas_on_a_node(group):
        key = HYBRID_BALANCING if worker.has(HYBRID_BALANCING) else EXTERNAL_BALANCING
        message = f"{key} needs whole DP ranks on each node, and {group.parallel} has none"
        yield Finding(message, "Remove it.", worker.origin(key))


@rule("step-too-small", "error", "config/scheduler.py", each_complete_group)
def step_too_small(worker: GroupSettings) -> Iterator[Finding]:
    """Each running request needs a token in a step, and vLLM stops if they cannot all have one."""
    tokens, requests = (worker.number(key) or 0 for key in (STEP_TOKENS, SEQUENCES))
    if 0 < tokens < requests:
        message = f"{STEP_TOKENS} {tokens} is below {SEQUENCES} {requests}"
        yield Finding(message, "Raise the one, or lower the other.", worker.origin(STEP_TOKENS))


@rule("transfer-unproven", "warning", "v1/metrics/loggers.py", each_complete_group)
def transfer_unproven(worker: GroupSettings) -> Iterator[Finding]:
    """Decode answers even if no KV cache reaches it, and only its metrics tell."""
    if worker.role == "decode" and worker.has(key := Key("flag", "disable-log-stats")):
        message = f"{key} hides whether the KV cache is transferred"
        yield Finding(message, "Remove it.", worker.origin(key))


@rule(
    "misspelt-option",
    "warning",
    "distributed/kv_transfer/kv_connector/v1/moriio",
    each_complete_group,
)
def misspelt_option(worker: GroupSettings) -> Iterator[Finding]:
    """A connector ignores the options that it does not know."""
    for name in extras_of(worker.group) if connector_of(worker.group) == MORIIO else ():
        if (meant := nearest(name, MORIIO_OPTIONS, cutoff=0.85)) not in (None, name):
            remedy = f'Did you mean "{meant}"?'
            yield Finding(f"MoRI-IO ignores {name}", remedy, worker.origin(KV_TRANSFER_CONFIG))


@rule("expandable-segments", "error", "config/vllm.py", each_complete_group)
def expandable_segments(worker: GroupSettings) -> Iterator[Finding]:
    """That allocator moves memory which a KV connector has registered, so vLLM refuses the pair.

    Older versions start, and their transfers may then fail.
    """
    key = Key("env", "PYTORCH_CUDA_ALLOC_CONF")
    has_connector = connector_of(worker.group) or worker.has(KV_TRANSFER_CONFIG)
    is_exempt = any(
        worker.has(Key("flag", f"enable-{x}")) for x in ("cumem-allocator", "sleep-mode")
    )
    if has_connector and "expandable_segments:True" in (worker.text(key) or "") and not is_exempt:
        is_refused = version_key(worker.draft.plan.engine_version) >= (0, 32)
        yield Finding(
            f"expandable_segments does not work with {worker.role}'s KV connector",
            "Remove it" + (", or add the flag enable-cumem-allocator." if is_refused else "."),
            worker.origin(key),
            None if is_refused else "warning",
        )
