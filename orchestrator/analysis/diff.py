"""What differs between two plans."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.plan import Plan, show_value

_DEPLOYMENT = ("engine", "engine_version", "mode", "container", "image")


@dataclass(frozen=True)
class Difference:
    role: str  # or "deployment", or "sweep"
    name: str
    a: str | None
    b: str | None


def diff_plans(a: Plan, b: Plan) -> list[Difference]:
    """Hosts, addresses and ports are left out: they say where it ran, not what."""
    left, right = _facts(a), _facts(b)
    return [
        Difference(role, name, ours.get(name), theirs.get(name))
        for role in left | right
        for ours, theirs in [(left.get(role, {}), right.get(role, {}))]
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def _facts(plan: Plan) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, object]] = {
        "deployment": {"model": plan.model.name} | {key: getattr(plan, key) for key in _DEPLOYMENT},
        "sweep": dict(_leaves("", plan.sweep.model_dump())),
    }
    for group in plan.groups:
        sections[group.role] = {key: getattr(group, key) for key in ("workers", "parallel", "mtp")}
    for role, settings in plan.settings.items():
        in_force = (s for s in settings if s.key.kind != "limit" and s.value is not None)
        sections.setdefault(role, {}).update({str(s.key): show_value(s.value) for s in in_force})
    return {
        role: {name: str(value) for name, value in facts.items() if value is not None}
        for role, facts in sections.items()
    }


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(f"{name}.{key}".lstrip("."), child)
    elif isinstance(value, float) and value.is_integer():  # 300 is read back as 300.0
        yield name, int(value)
    else:
        yield name, None if value == [] else value
