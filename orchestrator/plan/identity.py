"""When two launches are the same. Reuse, --resume, `diff` and `compare` all ask here."""

from collections.abc import Hashable
from dataclasses import dataclass

from orchestrator.plan.model import Plan, Process
from orchestrator.plan.secrets import masked
from orchestrator.plan.settings import OBSERVE, Setting, show_value

Facts = dict[str, dict[str, str]]  # by section, then by name

_DEPLOYMENT = ("engine", "engine_version", "mode", "container", "image")


@dataclass(frozen=True)
class Difference:
    role: str  # or "deployment", or "sweep"
    name: str
    a: str | None
    b: str | None

    def __str__(self) -> str:
        return f"{self.name} {self.a or 'unset'} -> {self.b or 'unset'}"


def process_identity(plan: Plan, process: Process) -> Hashable:
    """Equal for two planned processes if a running one of them could serve as the other."""
    container = (process.image, plan.model) if plan.container != "none" else None
    place = (process.host, process.spans, process.gpus)
    return (
        container,
        place,
        process.setup,
        process.argv,
        *process.env.items(),
        *process.files.items(),
    )


def launch_differences(a: Plan, b: Plan) -> list[Difference]:
    """Hosts, addresses, ports and secrets are left out, since they do not change what runs."""
    a, b = masked(a), masked(b)
    every, observing = differences(_launch_facts(a), _launch_facts(b)), _observing(a, b)
    found = [each for each in every if (each.role, each.name) not in observing]
    if None not in (a.observe, b.observe):
        found += differences(observing_facts(a), observing_facts(b))
    if a.container_options is not None and b.container_options is not None:
        found += differences(
            {"deployment": a.container_options}, {"deployment": b.container_options}
        )
    return found


def differences(a: Facts, b: Facts) -> list[Difference]:
    return [
        Difference(section, name, ours.get(name), theirs.get(name))
        for section in a | b
        for ours, theirs in [(a.get(section, {}), b.get(section, {}))]
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def observing_facts(plan: Plan) -> Facts:
    return {"deployment": {} if plan.observe is None else {"observe": str(plan.observe).lower()}}


def _launch_facts(plan: Plan) -> Facts:
    deployment = {"model": plan.model.name} | {key: getattr(plan, key) for key in _DEPLOYMENT}
    sections: dict[str, dict[str, object]] = {
        "deployment": deployment | {"packing": _packing(plan)}
    }
    for group in plan.groups:
        sections[group.role] = {key: getattr(group, key) for key in ("workers", "parallel", "mtp")}
        sections[group.role]["nodes"] = group.nodes if group.nodes > 1 else None
    for role, image in plan.images.items():
        sections.setdefault(role, {})["image"] = image if image != plan.image else None
    sections["deployment"] |= {"frontend": plan.frontend} | {
        f"frontend.{key}": value
        for key, value in plan.frontend_spec.model_dump(exclude_defaults=True).items()
        if key != "type"
    }
    for process in plan.processes:
        own = sections[process.owner]
        own["setup"] = process.setup or None
        own["wrapper"] = " ".join(process.argv[: process.wrapped]) or None
        own["runs"] = process.command[0] if process.kind == "service" else None
    if plan.routers[1:]:
        sections["router"]["replicas"] = len(plan.routers)
    for role, settings in plan.settings.items():
        in_force = (s for s in settings if s.key.kind != "limit" and s.value is not None)
        sections.setdefault(role, {}).update({str(s.key): _shown(s) for s in in_force})
    return {
        section: {name: str(value) for name, value in facts.items() if value is not None}
        for section, facts in sections.items()
    }


def _observing(a: Plan, b: Plan) -> set[tuple[str, str]]:
    """The key `observe` stands for these settings, unless a topology has removed one."""
    if a.observe == b.observe:  # Two releases may still turn different settings on.
        return set()
    found = {
        (group.role, str(setting.key), setting.value is not None)
        for group in (*a.groups, *b.groups)
        for setting in group.settings
        if OBSERVE in (setting.origin, *(earlier.origin for earlier in setting.overrode))
    }
    return {(role, name) for role, name, _ in found if (role, name, False) not in found}


def _shown(setting: Setting) -> str:
    """Earlier releases named the same RDMA devices to NCCL without a leading "="."""
    text = show_value(setting.value)
    return text.removeprefix("=") if setting.key.name == "NCCL_IB_HCA" else text


def _packing(plan: Plan) -> str | None:
    """The workers that share a host, as in "prefill-0+decode-0"."""
    ranks = ([p.name for p in found if p.kind == "rank"] for found in plan.on_host.values())
    return ", ".join("+".join(names) for names in ranks if len(names) > 1) or None
