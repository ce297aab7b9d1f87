"""Marks the secrets of a plan, each at the place where it stands.

A value from `!env` is marked only in the setting that it was given for, since "1" or a path may
stand anywhere else by chance. Only a distinctive credential is also looked for elsewhere.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import yaml

from orchestrator.spec.plan.model import Plan, Process
from orchestrator.spec.plan.settings import Key, Setting, show_value
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.secrets.marks import EnvSetting, EnvValue, Marker, has_marks
from orchestrator.spec.secrets.recognition import (
    distinctive_secrets,
    is_secret_name,
    looks_random,
    variable_for,
)
from orchestrator.spec.yaml.node import Formula

# The names of the places that are not a flag, a variable or a key of a config file.
SETUP, WRAPPER, COMMAND = "the setup", "the wrapper", "the command"
CONTAINER_ARGS, AIPERF_ARGS, DESCRIPTION = (
    "the container_args",
    "the aiperf_args",
    "the description",
)
_CONFIG = "the config"


def place_of(key: Key) -> str:
    return f"{_CONFIG} {key.name}" if key.kind == "config" else str(key)


class PlanMarker:
    """Making one finds the plan's secrets. `from_env` replaces the plan's own list."""

    def __init__(self, plan: Plan, from_env: Iterable[EnvSetting] | None = None) -> None:
        self._plan = plan
        self._from_env: dict[str, list[EnvSetting]] = defaultdict(list)
        read: dict[str, str] = {}
        for given in plan.from_env if from_env is None else from_env:
            self._from_env[given.name].append(given)
            read |= given.value.values
        self.marker = Marker(read)
        self._survey()
        self.credentials = self.marker.credentials | {
            value for name, value in read.items() if is_secret_name(name)
        }
        for name, value in read.items():
            self.marker.mark(value, name)
            self.credentials |= _credentials_inside(name, value)
        if self.secrets:
            copied = {*self.credentials, *filter(looks_random, read.values())}
            secrets, self.marker = self.secrets, Marker(self.secrets, distinctive_secrets(copied))
            self.marker.secrets |= secrets

    @property
    def secrets(self) -> dict[str, str]:
        """Each secret that has been marked, by its variable."""
        return self.marker.secrets

    def _survey(self) -> None:
        """Marks all settings and one process of each owner, which have every secret."""
        for owner, settings in self._plan.settings.items():
            self.settings(owner, settings)
        for process in {process.owner: process for process in self._plan.processes}.values():
            self.process(process)
        self.sweep(self._plan.sweep)
        self._container_options()

    def given(self, name: str, owner: str = "") -> list[EnvValue]:
        """What `!env` gave at one place."""
        return [x.value for x in self._from_env.get(name, ()) if x.owner in ("", owner)]

    def plan(self) -> Plan:
        plan, key = self._plan, self._plan.api_key
        keys = [given.value for given in self._from_env.get("--api-key", ())]
        return replace(
            plan,
            api_key=key and self.marker.in_text("api-key", key, keys),
            groups=tuple(
                replace(group, settings=self.settings(group.role, group.settings))
                for group in plan.groups
            ),
            router_settings=self.settings("router", plan.router_settings),
            service_settings={
                name: self.settings(name, settings)
                for name, settings in plan.service_settings.items()
            },
            processes=tuple(map(self.process, plan.processes)),
            sweep=self.sweep(plan.sweep),
            container_options=self._container_options(),
            from_env=(),
        )

    def settings(self, owner: str, settings: Sequence[Setting]) -> tuple[Setting, ...]:
        return tuple(self._setting(owner, setting) for setting in settings)

    def _setting(self, owner: str, setting: Setting) -> Setting:
        key, value, given = setting.key, setting.value, self.given(place_of(setting.key), owner)
        if key.kind == "limit":  # Its number is shown, but not a secret that went into it.
            return replace(setting, worked=setting.formula) if given else setting

        def text(written: str) -> str:
            if key.kind == "config" and written.startswith('"'):
                return self._json(key.name, written, given)
            return self.marker.in_text(key.name, written, given)

        if key.kind == "config" and isinstance(value, str):
            value = self._json(key.name, value, given)
        elif isinstance(value, str):
            value = text(value)
        elif whole := self._whole(owner, place_of(setting.key)):
            value = (text(whole.text),) if isinstance(value, tuple) else value
        elif isinstance(value, tuple):
            value = self.marker.in_words(value, lambda _: given, key.name)
        # An expression's own text is no credential, even if its result is one.
        formula, worked = (
            self.marker.in_text("", written, given) for written in (setting.formula, setting.worked)
        )
        return replace(
            setting,
            value=value,
            formula=formula,
            worked=formula if has_marks(show_value(value)) else worked,
            overrode=tuple(replace(old, written=text(old.written)) for old in setting.overrode),
        )

    def _json(self, name: str, text: str, given: Sequence[EnvValue]) -> str:
        data = json.loads(text)
        marked = self.marker.in_data(name, data, given, is_nested=True)
        return text if marked == data else json.dumps(marked, ensure_ascii=False)

    def _whole(self, owner: str, name: str) -> EnvValue | None:
        wholes = (x for x in self._from_env.get(name, ()) if x.is_whole and x.owner == owner)
        return next((given.value for given in wholes), None)

    def process(self, process: Process) -> Process:
        """Its command keeps the number of its words."""
        owner, marker = process.owner, self.marker
        wrapper = self.words(WRAPPER, process.argv[: process.wrapped])
        return replace(
            process,
            argv=(*wrapper, *self._command(owner, process.command)),
            env={
                name: marker.in_text(name, value, self.given(name, owner))
                for name, value in process.env.items()
            },
            files={path: self._file(path, text) for path, text in process.files.items()},
            setup=marker.in_text("setup", process.setup, self.given(SETUP)),
        )

    def words(self, place: str, words: Sequence[str]) -> tuple[str, ...]:
        return self.marker.in_words(words, lambda _: self.given(place))

    def written(self, key: str, value: Any) -> Any:
        """Marks a key that is no setting, such as `setup`, as it stands in a topology."""
        if key == "worker_env":
            return {name: self._written(name, text, name) for name, text in value.items()}
        place = {"setup": SETUP, "wrapper": WRAPPER, "command": COMMAND}.get(key)
        return self._written(key, value, place) if place else value

    def _written(self, name: str, value: Any, place: str) -> Any:
        given = self.given(place)
        if isinstance(value, Formula):
            return Formula(self.marker.in_text("", str(value.text), given))
        if not isinstance(value, list):
            return self.marker.in_data(name, value, given)
        if place == SETUP:
            return [self._written(name, line, place) for line in value]
        words = self.words(place, [word if isinstance(word, str) else "" for word in value])
        return [
            word if isinstance(written, str) else self._written(name, written, place)
            for written, word in zip(value, words, strict=True)
        ]

    def _command(self, owner: str, words: Sequence[str]) -> list[str]:
        def given(flag: str) -> list[EnvValue]:
            return [*self.given(f"--{flag}", owner), *self.given(COMMAND, owner)]

        marked, flag = list(self.marker.in_words(words, given)), ""
        for index, word in enumerate(words):
            head = ""
            if word.startswith("--"):
                flag, equals, word = word.partition("=")
                head = flag + equals
            whole = self._whole(owner, flag) if word else None
            if whole and word != whole.text:  # An adapter has split it, or added to its JSON.
                marked[index] = head + self.marker.mark(word, variable_for(flag[2:]))
        return marked

    def _file(self, path: str, text: str) -> str:
        """Every file that orch writes for a process is JSON or YAML."""
        given = [x.value for name, xs in self._from_env.items() if _CONFIG in name for x in xs]
        load: Callable[[str], Any] = yaml.safe_load if path.endswith(".yaml") else json.loads
        try:
            data = load(text)
        except (ValueError, yaml.YAMLError):
            return self.marker.in_text("", text, given)
        if (marked := self.marker.in_data("", data, given)) == data:
            return text
        if path.endswith(".yaml"):
            return yaml.safe_dump(marked, sort_keys=False, allow_unicode=True, width=1 << 20)
        return json.dumps(marked, indent=1) + "\n"

    def sweep(self, sweep: Sweep) -> Sweep:
        words = self.words(AIPERF_ARGS, sweep.aiperf_args)
        return sweep.model_copy(update={"aiperf_args": list(words)})

    def _container_options(self) -> dict[str, str] | None:
        options = self._plan.container_options
        if not (options and "container_args" in options):
            return options
        joined = self.marker.in_text("", options["container_args"], self.given(CONTAINER_ARGS))
        return options | {"container_args": joined}


def _credentials_inside(name: str, value: str) -> set[str]:
    """Finds what a server may print of a longer value, such as the password in a URL."""
    marker = Marker()
    marker.in_text(name, value)
    return marker.credentials | set(filter(looks_random, re.findall(r"[\w+=-]+", value)))
