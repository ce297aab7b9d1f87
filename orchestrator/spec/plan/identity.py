"""When two launches are the same. Reuse, --resume, `diff` and `compare` all ask here."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from orchestrator.spec.plan.model import Plan, Process
from orchestrator.spec.plan.secrets import fingerprint, is_masked_form, mask_plan
from orchestrator.spec.plan.settings import OBSERVE, Setting, show_value
from orchestrator.spec.secrets.recognition import MASK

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
    """Hosts, addresses, ports and credentials are left out, since they do not change what runs."""
    a, b = mask_plan(a), mask_plan(b)
    every, observing = differences(_launch_facts(a, b), _launch_facts(b, a)), _observing(a, b)
    found = [each for each in every if (each.role, each.name) not in observing]
    if None not in (a.observe, b.observe):
        found += differences(observing_facts(a), observing_facts(b))
    if a.container_options is not None and b.container_options is not None:
        found += differences(
            {"deployment": a.container_options}, {"deployment": b.container_options}
        )
    found = [each for each in found if not _is_only_masked(each, a, b)]
    return [*found, *_hidden_differences(a, b, found)]


def _is_only_masked(difference: Difference, a: Plan, b: Plan) -> bool:
    """Whether the two sides have one value, of which only one side hides some or all."""
    if difference.a is None or difference.b is None:
        return False
    place = f"{difference.role} {difference.name}"
    sides = [(difference.a, a), (difference.b, b)]
    # A mask with no fingerprint hides a credential, or is from an earlier release.
    for (text, plan), (other, _) in (sides, sides[::-1]):
        if MASK in text and place not in plan.fingerprints and is_masked_form([text], [other]):
            return True
    if place not in a.fingerprints | b.fingerprints:
        return False
    return len({plan.fingerprints.get(place) or fingerprint(text) for text, plan in sides}) == 1


def _hidden_differences(a: Plan, b: Plan, shown: list[Difference]) -> Iterator[Difference]:
    """Finds the values that read the same on both sides, since they differ behind a mask."""
    ours, theirs = a.fingerprints, b.fingerprints
    listed = {f"{each.role} {each.name}" for each in shown}
    for place in sorted(ours.keys() & theirs.keys() - listed):
        if ours[place] != theirs[place]:
            role, _, name = place.partition(" ")
            yield Difference(role, name, MASK, "<another secret>")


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


def _launch_facts(plan: Plan, other: Plan) -> Facts:
    """List what `plan` launches, for a comparison with `other`."""
    # If a role has an image of its own on one side, both sides name the image that it runs.
    own_images = {r for p in (plan, other) for r, image in p.images.items() if image != p.image}
    deployment = {"model": plan.model.name} | {key: getattr(plan, key) for key in _DEPLOYMENT}
    if {plan.mode, other.mode} == {"serving", "throughput"}:
        del deployment["mode"]  # Whatever these two change is listed among the settings.
    sections: dict[str, dict[str, object]] = {
        "deployment": deployment | {"packing": _packing(plan)}
    }
    for group in plan.groups:
        sections[group.role] = {key: getattr(group, key) for key in ("workers", "parallel", "mtp")}
        sections[group.role]["nodes"] = group.nodes if group.nodes > 1 else None
    for role, image in plan.images.items():
        sections.setdefault(role, {})["image"] = image if role in own_images else None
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
    sharing = ", ".join("+".join(names) for names in ranks if len(names) > 1)
    return f"{sharing}, on the same GPUs" if plan.shared_gpus else sharing or None
