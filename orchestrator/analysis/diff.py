"""What differs between two plans."""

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
        "sweep": {key: _tidy(value) for key, value in plan.sweep.model_dump().items()},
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


def _tidy(value: object) -> object:
    """A default of 300 is read back from a file as 300.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
