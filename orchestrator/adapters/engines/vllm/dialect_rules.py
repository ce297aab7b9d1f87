"""These rules apply to both vLLM and ATOM."""

from collections.abc import Iterator

from orchestrator.adapters.engines.settings import (
    GPU_MASKS,
    GroupSettings,
    as_map,
    each_complete_group,
    json_flag,
)
from orchestrator.adapters.engines.vllm.connectors import (
    EXTRA_CONFIG,
    KV_TRANSFER_CONFIG,
    rendered_transfer,
)
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Finding, rule

_ARGUMENTS = "arg_utils.py"
_OF_ONE_PROCESS = (
    "VLLM_HOST_IP",
    "ATOM_HOST_IP",
    "VLLM_NIXL_SIDE_CHANNEL_HOST",
    "VLLM_NIXL_SIDE_CHANNEL_PORT",
)


@rule("too-few-gpus", "error", _ARGUMENTS, each_complete_group)
def too_few_gpus(worker: GroupSettings) -> Iterator[Finding]:
    """Pipeline stages multiply a worker's GPUs, and a mask replaces the one that orch sets."""
    group, stages = worker.group, Key("flag", "pipeline-parallel-size")
    if (count := worker.number(stages) or 1) > group.shape.pp:
        needed = count * group.shape.stage_gpus
        message = f"{group.role} needs {needed} GPUs, and {group.parallel} has fewer"
        remedy = f"Remove {stages}, and give pp in the map form of parallel."
        yield Finding(message, remedy, worker.origin(stages))
    ranks = worker.ranks
    for mask in filter(worker.has, GPU_MASKS):
        visible = len((group.text(mask) or "").replace(",", " ").split())
        if visible < len(ranks[0].gpus) or any(process.gpus[0] for process in ranks):
            message = f"{mask} hides GPUs that {group.role} was given"
            yield Finding(message, "Remove it.", worker.origin(mask))


@rule("layout-changed", "warning", "InferenceX commit 1a57669d9", each_complete_group)
def layout_changed(worker: GroupSettings) -> Iterator[Finding]:
    """Results are labelled with `parallel`, and a DEP8 result has been published as TP8."""
    group, experts = worker.group, Key("flag", "enable-expert-parallel")
    if (experts in group.active) != group.expert_parallel:
        has = "has" if experts in group.active else "lacks"
        message = f"{group.role} is labelled {group.parallel}, but {has} {experts}"
        yield Finding(message, "Change parallel instead of the flags.", worker.origin(experts))


@rule("placed-by-orch", "warning", "the addresses in the plan", each_complete_group)
def placed_by_orch(worker: GroupSettings) -> Iterator[Finding]:
    """Roles, addresses and ports differ for each process, so a topology cannot know them."""
    given = json_flag(worker.group, KV_TRANSFER_CONFIG)
    runs = rendered_transfer(worker.ranks[0])
    for ours, theirs in (
        (given, runs),
        (as_map(given.get(EXTRA_CONFIG)), as_map(runs.get(EXTRA_CONFIG))),
    ):
        for name in (x for x in ours if x != EXTRA_CONFIG and ours[x] != theirs.get(x)):
            message = f"orch replaces {name} with {theirs.get(name)} on {worker.role}"
            yield Finding(message, "Remove it.", worker.origin(KV_TRANSFER_CONFIG))
    is_spread = len(worker.draft.plan.ranks) > 1
    for key in (Key("env", name) for name in _OF_ONE_PROCESS):
        if key in worker.group.active and is_spread:
            message = f"{key} would replace the one that orch gives each process"
            remedy = "Remove it. The cluster file's interface and ports change those."
            yield Finding(message, remedy, worker.origin(key), "error")


@rule("still-on", "warning", _ARGUMENTS, each_complete_group)
def still_on(worker: GroupSettings) -> Iterator[Finding]:
    """`false` only leaves a flag out, and these features are on until --no-... turns them off."""
    names = {setting.key.name.replace("_", "-"): setting for setting in worker.group.settings}
    for name in ("enable-prefix-caching", "enable-chunked-prefill"):
        setting = names.get(name)
        is_off = names.keys() & {f"no-{name}", name.replace("enable", "disable")}
        if setting and not (setting.value or setting.overrode or is_off):
            message = f"leaving --{name} out does not turn it off"
            yield Finding(message, f'Write "no-{name}: true".', setting.origin)
