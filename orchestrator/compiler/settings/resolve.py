"""Gives every setting its final value, following expressions to whatever they depend on."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrator.adapters.engines import Engine
from orchestrator.compiler.settings.assignments import Assignment, History
from orchestrator.compiler.settings.expressions import MAX_ITEMS, ExpressionError, evaluate
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, suggest
from orchestrator.spec.plan import Group, Key, Kind, Overridden, Setting, Value, show_value
from orchestrator.spec.schema.settings import ConfigValue, WrittenValue
from orchestrator.spec.schema.topology import Topology
from orchestrator.spec.schema.values import parse_count
from orchestrator.spec.yaml.node import Formula

MAX_CHAIN = 16
MAX_COMPUTED_CHARACTERS = 4 << 20  # of all expressions together
ACCURACY_MODE = Origin("accuracy mode")
_GROUP_FACTS = ("role", "layout", "gpus", "nodes", "workers", "mtp")


class Resolver:
    """`histories` has an entry for each group's role, for the router and for each service."""

    def __init__(
        self,
        spec: Topology,
        engine: Engine,
        groups: Sequence[Group],
        histories: Mapping[str, History],
    ) -> None:
        self.spec, self.engine, self.histories = spec, engine, histories
        self.groups: dict[str, Group] = {group.role: group for group in groups}
        self.diagnostics: list[Diagnostic] = []
        self._done: dict[tuple[str, Key], Setting] = {}
        self._open: list[tuple[str, Key]] = []
        self._following_concurrency: set[tuple[str, Key]] = set()
        self._computed_characters = 0

    def resolved(self, group: Group) -> Group:
        settings = self.settings(group.role)
        is_complete = len(settings) == len(self.histories[group.role])
        return replace(group, settings=settings, is_complete=is_complete)

    def settings(self, role: str) -> tuple[Setting, ...]:
        """Those that can be computed. The others are reported in `diagnostics`."""
        found = []
        for key in self.histories[role]:
            try:
                found.append(self._setting(role, key))
            except InputError as error:
                self.diagnostics += error.diagnostics
        return tuple(found)

    def _setting(self, role: str, key: Key) -> Setting:
        if (role, key) not in self._done:
            self._refuse_cycle(role, key)
            *earlier, last = self.histories[role][key]
            self._open.append((role, key))
            try:
                setting = self._for_mode(self._compute(role, last))
            except ExpressionError as error:
                raise InputError.of(
                    "bad-expression", str(error), error.remedy, last.origin
                ) from None
            finally:
                self._open.pop()
            overrode = tuple(
                Overridden(_as_written(a.written), a.origin) for a in reversed(earlier)
            )
            self._done[role, key] = replace(
                setting,
                is_from_file=last.is_from_file,
                overrode=setting.overrode + overrode,
                follows_concurrency=(role, key) in self._following_concurrency,
            )
        if self._done[role, key].follows_concurrency:
            self._following_concurrency.update(self._open)
        return self._done[role, key]

    def _refuse_cycle(self, role: str, key: Key) -> None:
        if (role, key) in self._open:
            # Told from the same member wherever it was entered, so that it is reported once.
            cycle = self._open[self._open.index((role, key)) :]
            start = cycle.index(min(cycle))
            role, key = cycle[start]
            chain = " -> ".join(f"{r}.{k.name}" for r, k in cycle[start:] + cycle[: start + 1])
            message, remedy = f"depends on itself: {chain}", "Give one of them a number."
        elif len(self._open) >= MAX_CHAIN:
            message = f"ends a chain of more than {MAX_CHAIN} expressions"
            remedy = "Give one of them a value."
        else:
            return
        raise InputError.of(
            "expression-cycle", message, remedy, self.histories[role][key][-1].origin
        )

    def _compute(self, role: str, last: Assignment) -> Setting:
        if last.limit:
            limit = self._setting(role, Key("limit", last.limit))
            counts_up = self.engine.limits[last.limit].counts_up
            value = _final(last.key.kind, _one_to(limit.value) if counts_up else limit.value)
            value = (
                self.engine.flag_words(last.key.name, value) if isinstance(value, tuple) else value
            )
            return Setting(last.key, value, last.origin, limit.formula, limit.worked, last.limit)
        if not isinstance(last.written, Formula):
            value = _final(last.key.kind, self._merged(role, last))
            if isinstance(value, tuple) and role in self.groups:
                value = self.engine.flag_words(last.key.name, value)
            return Setting(last.key, value, last.origin)
        if self._computed_characters > MAX_COMPUTED_CHARACTERS:
            message = f"comes after expressions that made over {MAX_COMPUTED_CHARACTERS >> 20} MiB"
            raise ExpressionError(message, "No command line is that long. Shorten them.")
        result = evaluate(
            last.written.text,
            lambda name: self._look_up(role, name),
            lambda name: self._look_up_flag(role, name),
        )
        self._computed_characters += len(str(result.value))
        value = _final(last.key.kind, result.value)
        return Setting(last.key, value, last.origin, last.written.text, result.worked)

    def _merged(self, role: str, last: Assignment) -> WrittenValue:
        """JSON maps merge over the maps before them, as every map in a topology does."""
        return functools.reduce(_overlaid, (a.written for a in self.histories[role][last.key]))

    def _for_mode(self, setting: Setting) -> Setting:
        if self.spec.mode != "accuracy":
            return setting
        if not self.engine.is_benchmark_only(setting.key, setting.value):
            return setting
        overrode = (Overridden(show_value(setting.value), setting.origin),)
        rest = self.engine.accuracy_mode_value(setting.key, setting.value)
        return Setting(setting.key, rest, ACCURACY_MODE, overrode=overrode)

    def _look_up(self, role: str, name: str) -> object:
        sizing = self.spec.sizing
        if name == "concurrency":
            if not sizing.concurrency:
                remedy = "Add sweep: {concurrency: [128, 256]} to the topology, or pass --conc."
                raise ExpressionError("is derived from the concurrency, and none is given", remedy)
            self._following_concurrency.update(self._open)
            return sizing.concurrency
        shared = {"isl": sizing.isl, "osl": sizing.osl, "mode": self.spec.mode or "throughput"}
        if name in shared:
            return shared[name]
        owner, _, field = name.rpartition(".")
        # A recipe's `decode.x` means the group that generates, which may be an aggregated one.
        owner = "server" if owner in ("prefill", "decode") and "server" in self.groups else owner
        group = self.groups.get(owner or role)
        if group and field in _GROUP_FACTS:
            return getattr(group, field)
        if group and field in self.engine.limits:
            return self._value(group.role, Key("limit", field))
        own = [*_GROUP_FACTS, *self.engine.limits]
        known = ["concurrency", *shared, *(f"{r}.{n}" for r in self.groups for n in own)]
        known += own if role in self.groups else []
        remedy = suggest(name, known) or f"Use concurrency, isl, osl, mode, {', '.join(own)}."
        raise ExpressionError(f'"{name}" is not a known name', remedy)

    def _look_up_flag(self, role: str, name: str) -> object:
        value = self._value(role, Key("flag", self.engine.flag_name(name)))
        if not isinstance(value, tuple):
            return value
        text = " ".join(value)
        return text if (number := parse_count(text)) is None else number

    def _value(self, role: str, key: Key) -> Value:
        return self._setting(role, key).value if key in self.histories[role] else None


def _one_to(last: Value) -> list[int] | None:
    if not isinstance(last, int):
        return None
    if not 1 <= last <= MAX_ITEMS:
        raise ExpressionError(f"{last} is out of range", f"Give 1 to {MAX_ITEMS}.")
    return list(range(1, last + 1))


def _overlaid(earlier: WrittenValue, later: WrittenValue) -> WrittenValue:
    if isinstance(earlier, ConfigValue) and isinstance(later, ConfigValue):
        return ConfigValue(_overlaid(earlier.value, later.value))
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _overlaid(earlier.get(key), value) for key, value in later.items()}


def _final(kind: Kind, value: object) -> Value:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None:
        return None
    if kind == "config":
        return json.dumps(
            value.value if isinstance(value, ConfigValue) else value, ensure_ascii=False
        )
    if kind == "limit":
        if type(value) is not int:
            remedy = "A limit is a whole number. Divide with //, or use ceil()."
            raise ExpressionError(f"comes to {value!r:.60}", remedy)
        return value
    if kind == "env":
        return _word(value)
    if isinstance(value, bool):
        return value or None
    return tuple(map(_word, value)) if isinstance(value, list | tuple) else (_word(value),)


def _word(value: object) -> str:
    if isinstance(value, list) or "\0" in str(value):
        raise ExpressionError(f"comes to {value!r:.60}, where text is needed", "Give one value.")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | bool) else str(value)


def _as_written(written: WrittenValue) -> str:
    if isinstance(written, Formula):
        return written.text
    if isinstance(written, ConfigValue):
        return json.dumps(written.value, ensure_ascii=False)
    return _word(written) if isinstance(written, dict) else show_value(written)
