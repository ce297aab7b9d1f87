"""Where a value in a plan came from."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.adapters.engines import engine_for
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Key, Plan, Setting
from orchestrator.spec.plan.settings import config_in


@dataclass(frozen=True)
class Explanation:
    owner: str  # a role, or one process
    setting: Setting


def explain(plan: Plan, topology: LayeredTopology, name: str | None) -> list[Explanation]:
    """`name` is a flag, variable, limit or typed key, with or without a role before it."""
    stated = list(_stated(plan))
    if name is None:
        return [found for found in stated if found.setting.value is not None]
    known = [*stated, *_typed(plan, topology), *_placed(plan, stated)]
    role, _, rest = name.removeprefix("services.").partition(".")
    roles = [*plan.settings]
    wanted_roles, name = ([role], rest) if role in roles and rest else (roles, name)
    for section in ("flags.", "env.", "limits.", "config."):
        name = name.removeprefix(section)

    engine = engine_for(plan.engine, plan.engine_version)
    keys = {Key("flag", engine.flag_name(name)), Key("env", name), Key("env", name.upper())}
    keys |= {Key("limit", name.replace("-", "_")), engine.typed_keys.get(name, Key("env", name))}
    keys.add(Key("config", name.partition(".")[0]))
    owners = {*wanted_roles, *(p.name for p in plan.processes if p.owner in wanted_roles)}
    candidates = [found for found in known if found.owner in owners]
    matches = [f for f in candidates if f.setting.key in keys or _has_field(plan, f, name)]
    if not matches:
        names = [*(found.setting.key.name for found in candidates), *engine.typed_keys]
        remedy = suggest(name.lstrip("-"), names) or "Leave out the name to list all that are."
        raise InputError.of("not-set", f'"{name}" is not set in {plan.name}', remedy)
    # A limit and the flag that carries it may have one name, and are then one answer.
    carried = {(found.owner, found.setting.limit) for found in matches}
    return [found for found in matches if (found.owner, found.setting.key.name) not in carried]


def _has_field(plan: Plan, found: Explanation, name: str) -> bool:
    """A field of a config file's section may be named without that section."""
    key = found.setting.key
    section = config_in(plan.settings[found.owner]).get(key.name) if key.kind == "config" else None
    return isinstance(section, dict) and name in section


def _stated(plan: Plan) -> Iterator[Explanation]:
    for role, settings in plan.settings.items():
        yield from (Explanation(role, setting) for setting in settings)


def _typed(plan: Plan, topology: LayeredTopology) -> Iterator[Explanation]:
    """The keys that give a group its shape and its place."""
    for group in plan.groups:
        for key in ("workers", "parallel", "mtp"):
            is_given = topology.node.has(group.role, key)
            origin = topology.node.origin(group.role, key) if is_given else Origin("orch's default")
            yield Explanation(group.role, Setting(Key("limit", key), getattr(group, key), origin))
        spec, role = topology.spec, group.role
        rank = next(rank for rank in plan.ranks if rank.role == role)  # Its secrets are masked.
        given = {
            "image": spec.image_of(role),
            "setup": spec.setup_of(role) and rank.setup,
            "wrapper": rank.argv[: len(spec.wrapper_of(role))],
            "hosts": tuple(getattr(spec, role).hosts),
        }
        for key, value in given.items():
            path = (role, key) if topology.node.has(role, key) else (key,)
            if value:
                yield Explanation(
                    role, Setting(Key("limit", key), value, topology.node.origin(*path))
                )


def _placed(plan: Plan, stated: list[Explanation]) -> Iterator[Explanation]:
    """What is in a command and in no setting, which orch derives from the placement."""
    given = {(found.owner, found.setting.key): found.setting.value for found in stated}
    for process in plan.listed:
        origin = Origin(f"orch, for {process.name} on {process.host}")
        values: dict[Key, tuple[str, ...]] = {Key("env", k): (v,) for k, v in process.env.items()}
        key = None
        for word in process.argv:
            if word.startswith("--"):
                values.setdefault(key := Key("flag", word[2:].partition("=")[0]), ())
            elif key:
                values[key] += (word,)
        for key, words in values.items():
            own = given.get((process.owner, key))
            is_completed = key.kind == "flag" and isinstance(own, tuple) and words not in ((), own)
            if (process.owner, key) not in given or is_completed:
                yield Explanation(process.name, Setting(key, words or True, origin))
