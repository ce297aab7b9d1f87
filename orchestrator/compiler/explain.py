"""Answers `orch explain`: finds a setting in a plan, and says where its value came from."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.adapters.engines import engine_for
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Key, Plan, Process, Setting
from orchestrator.spec.plan.settings import config_in


@dataclass(frozen=True)
class Explanation:
    """One setting of a plan, with where it was set and the role or process that it applies to."""

    owner: str  # The name of a role, or of one process.
    setting: Setting


def explain(plan: Plan, topology: LayeredTopology, name: str | None) -> list[Explanation]:
    """Return the plan's settings with this name. With no name, return those that its roles set.

    `name` is a flag, an environment variable, a limit or another key of the topology. It may start
    with a role, as in "decode.page-size". Raise InputError if the plan has no such setting.
    """
    settings = list(_role_settings(plan))
    if name is None:
        return [item for item in settings if item.setting.value is not None]

    roles, name = _split_name(plan, name)
    owners = {*roles, *(process.name for process in plan.processes if process.owner in roles)}
    everything = [
        *settings,
        *_layout_settings(plan, topology),
        *_placement_settings(plan, settings),
    ]
    candidates = [item for item in everything if item.owner in owners]

    engine = engine_for(plan.engine, plan.engine_version)
    keys = {
        Key("flag", engine.flag_name(name)),
        Key("env", name),
        Key("env", name.upper()),
        Key("limit", name.replace("-", "_")),
        Key("config", name.partition(".")[0]),
    }
    if name in engine.typed_keys:
        keys.add(engine.typed_keys[name])
    matches = [
        item for item in candidates if item.setting.key in keys or _has_field(plan, item, name)
    ]
    if not matches:
        names = [*(item.setting.key.name for item in candidates), *engine.typed_keys]
        remedy = suggest(name.lstrip("-"), names) or "Leave out the name to list every setting."
        raise InputError.of("not-set", f'"{name}" is not set in {plan.name}', remedy)
    # A limit and the flag that passes it to the engine may have one name. Only the flag is shown.
    passed_limits = {(item.owner, item.setting.limit) for item in matches}
    return [item for item in matches if (item.owner, item.setting.key.name) not in passed_limits]


def _split_name(plan: Plan, name: str) -> tuple[list[str], str]:
    """Split a name such as "decode.flags.page-size" into the roles that it means and a bare name.

    A name that starts with no role means all of the plan's roles.
    """
    roles = list(plan.settings)
    role, _, rest = name.removeprefix("services.").partition(".")
    if role in roles and rest:
        roles = [role]
        name = rest
    for section in ("flags.", "env.", "limits.", "config."):
        name = name.removeprefix(section)
    return roles, name


def _has_field(plan: Plan, item: Explanation, name: str) -> bool:
    """Return whether `item` is a section of the engine's config file that has a field `name`."""
    key = item.setting.key
    if key.kind != "config":
        return False
    section = config_in(plan.settings[item.owner]).get(key.name)
    return isinstance(section, dict) and name in section


def _role_settings(plan: Plan) -> Iterator[Explanation]:
    for role, settings in plan.settings.items():
        for setting in settings:
            yield Explanation(role, setting)


def _layout_settings(plan: Plan, topology: LayeredTopology) -> Iterator[Explanation]:
    """Yield the topology's keys that shape and place each role, such as `workers` and `image`."""
    spec, node = topology.spec, topology.node
    for group in plan.groups:
        role = group.role
        for key in ("workers", "parallel", "mtp"):
            origin = node.origin(role, key) if node.has(role, key) else Origin("orch's default")
            yield Explanation(role, Setting(Key("limit", key), getattr(group, key), origin))
        # The commands are taken from a process of the plan, in which secrets are masked.
        rank = next(rank for rank in plan.ranks if rank.role == role)
        values = {
            "image": spec.image_of(role),
            "setup": spec.setup_of(role) and rank.setup,
            "wrapper": rank.argv[: len(spec.wrapper_of(role))],
            "hosts": tuple(getattr(spec, role).hosts),
        }
        for key, value in values.items():
            if value:
                origin = node.origin(role, key) if node.has(role, key) else node.origin(key)
                yield Explanation(role, Setting(Key("limit", key), value, origin))


def _placement_settings(plan: Plan, role_settings: list[Explanation]) -> Iterator[Explanation]:
    """Yield the flags and variables that orch adds or completes for a process, such as a port."""
    role_values = {(item.owner, item.setting.key): item.setting.value for item in role_settings}
    for process in plan.listed:
        origin = Origin(f"orch, for {process.name} on {process.host}")
        for key, words in _flags_and_variables(process).items():
            is_added = (process.owner, key) not in role_values
            role_value = role_values.get((process.owner, key))
            is_completed = (
                key.kind == "flag"
                and isinstance(role_value, tuple)
                and words not in ((), role_value)
            )
            if is_added or is_completed:
                yield Explanation(process.name, Setting(key, words or True, origin))


def _flags_and_variables(process: Process) -> dict[Key, tuple[str, ...]]:
    """Return the value of each of a process's variables, and the words after each of its flags."""
    values: dict[Key, tuple[str, ...]] = {
        Key("env", name): (value,) for name, value in process.env.items()
    }
    flag = None
    for word in process.argv:
        if word.startswith("--"):
            flag = Key("flag", word[2:].partition("=")[0])
            values.setdefault(flag, ())
        elif flag:
            values[flag] += (word,)
    return values
