"""Replaces each secret in a plan with a mark, which names a variable that stands for the secret.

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
SETUP = "the setup"
WRAPPER = "the wrapper"
COMMAND = "the command"
CONTAINER_ARGS = "the container_args"
AIPERF_ARGS = "the aiperf_args"
DESCRIPTION = "the description"
_CONFIG = "the config"


def place_of(key: Key) -> str:
    """Return the name, such as "--api-key", under which a plan lists a setting's `!env` values."""
    return f"{_CONFIG} {key.name}" if key.kind == "config" else str(key)


class PlanMarker:
    """Finds a plan's secrets, and returns parts of the plan with placeholders instead of them.

    `from_env` replaces the plan's own list of the values that the YAML tag `!env` read from the
    environment.
    """

    def __init__(self, plan: Plan, from_env: Iterable[EnvSetting] | None = None) -> None:
        self._plan = plan
        self._from_env: dict[str, list[EnvSetting]] = defaultdict(list)  # by place
        variables: dict[str, str] = {}  # each variable that `!env` read, with its value
        for env_setting in plan.from_env if from_env is None else from_env:
            self._from_env[env_setting.name].append(env_setting)
            variables |= env_setting.value.values
        self.marker = Marker(variables)
        self._find_secrets()
        # The secrets that are tokens or passwords, as opposed to other values from `!env`.
        self.credentials = self.marker.credentials | {
            value for name, value in variables.items() if is_secret_name(name)
        }
        for name, value in variables.items():
            self.marker.mark(value, name)
            self.credentials |= _credentials_inside(name, value)
        if secrets := self.secrets:
            # From here on, a distinctive secret is also marked wherever it has been copied to.
            copied = {*self.credentials, *filter(looks_random, variables.values())}
            self.marker = Marker(secrets, distinctive_secrets(copied))
            self.marker.secrets |= secrets

    @property
    def secrets(self) -> dict[str, str]:
        """Each secret found in the plan, by the name of the variable that its placeholder names."""
        return self.marker.secrets

    def _find_secrets(self) -> None:
        """Collect the plan's secrets, looking at only one process of each role or service."""
        for owner, settings in self._plan.settings.items():
            self.settings(owner, settings)
        for process in {process.owner: process for process in self._plan.processes}.values():
            self.process(process)
        self.sweep(self._plan.sweep)
        self._container_options()

    def from_env_at(self, place: str, owner: str = "") -> list[EnvValue]:
        """Return the values that the YAML tag `!env` supplied to a flag, variable or script.

        `place` is its name, such as "--api-key", and `owner` is the role or service that has it.
        """
        env_settings = self._from_env.get(place, ())
        return [setting.value for setting in env_settings if setting.owner in ("", owner)]

    def plan(self) -> Plan:
        """Return the whole plan with a placeholder instead of each secret."""
        plan = self._plan
        api_keys = [setting.value for setting in self._from_env.get("--api-key", ())]
        return replace(
            plan,
            api_key=plan.api_key and self.marker.in_text("api-key", plan.api_key, api_keys),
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
        """Return the settings of the role or service `owner`, with placeholders for secrets."""
        return tuple(self._setting(owner, setting) for setting in settings)

    def _setting(self, owner: str, setting: Setting) -> Setting:
        key, value = setting.key, setting.value
        from_env = self.from_env_at(place_of(key), owner)
        if key.kind == "limit":  # A limit's number is shown, but not a secret that went into it.
            return replace(setting, worked=setting.formula) if from_env else setting

        def mark_text(written: str) -> str:
            if key.kind == "config" and written.startswith('"'):
                return self._json(key.name, written, from_env)
            return self.marker.in_text(key.name, written, from_env)

        if key.kind == "config" and isinstance(value, str):
            value = self._json(key.name, value, from_env)
        elif isinstance(value, str):
            value = mark_text(value)
        elif whole := self._whole_value(owner, place_of(setting.key)):
            value = (mark_text(whole.text),) if isinstance(value, tuple) else value
        elif isinstance(value, tuple):
            value = self.marker.in_words(value, lambda _: from_env, key.name)
        # An expression's own text is no credential, even if its result is one.
        formula, worked = (
            self.marker.in_text("", written, from_env)
            for written in (setting.formula, setting.worked)
        )
        return replace(
            setting,
            value=value,
            formula=formula,
            worked=formula if has_marks(show_value(value)) else worked,
            overrode=tuple(
                replace(old, written=mark_text(old.written)) for old in setting.overrode
            ),
        )

    def _json(self, name: str, text: str, from_env: Sequence[EnvValue]) -> str:
        data = json.loads(text)
        marked = self.marker.in_data(name, data, from_env, is_nested=True)
        return text if marked == data else json.dumps(marked, ensure_ascii=False)

    def _whole_value(self, owner: str, place: str) -> EnvValue | None:
        """Return the `!env` value that is the whole of a role's or service's setting, or else None.

        `owner` names the role or service, and `place` the setting, such as "--api-key".
        """
        for setting in self._from_env.get(place, ()):
            if setting.is_whole and setting.owner == owner:
                return setting.value
        return None

    def process(self, process: Process) -> Process:
        """Return the process with a placeholder for each secret. Its argv keeps its length."""
        owner, marker = process.owner, self.marker
        wrapper = self.words(WRAPPER, process.argv[: process.wrapped])
        return replace(
            process,
            argv=(*wrapper, *self._command(owner, process.command)),
            env={
                name: marker.in_text(name, value, self.from_env_at(name, owner))
                for name, value in process.env.items()
            },
            files={path: self._file(path, text) for path, text in process.files.items()},
            setup=marker.in_text("setup", process.setup, self.from_env_at(SETUP)),
        )

    def words(self, place: str, words: Sequence[str]) -> tuple[str, ...]:
        """Return the words of a command line with a placeholder for each secret.

        `place` names the part of the plan that they come from, such as `WRAPPER`.
        """
        return self.marker.in_words(words, lambda _: self.from_env_at(place))

    def written(self, key: str, value: Any) -> Any:
        """Return the YAML value of a topology's `key`, with a placeholder for each secret.

        Only `setup`, `wrapper`, `command` and `worker_env` are searched. Other values are
        unchanged.
        """
        if key == "worker_env":
            return {name: self._written(name, text, name) for name, text in value.items()}
        place = {"setup": SETUP, "wrapper": WRAPPER, "command": COMMAND}.get(key)
        return self._written(key, value, place) if place else value

    def _written(self, name: str, value: Any, place: str) -> Any:
        from_env = self.from_env_at(place)
        if isinstance(value, Formula):
            return Formula(self.marker.in_text("", str(value.text), from_env))
        if not isinstance(value, list):
            return self.marker.in_data(name, value, from_env)
        if place == SETUP:
            return [self._written(name, line, place) for line in value]
        words = self.words(place, [word if isinstance(word, str) else "" for word in value])
        return [
            word if isinstance(written, str) else self._written(name, written, place)
            for written, word in zip(value, words, strict=True)
        ]

    def _command(self, owner: str, words: Sequence[str]) -> list[str]:
        def from_env_for(flag: str) -> list[EnvValue]:
            return [*self.from_env_at(f"--{flag}", owner), *self.from_env_at(COMMAND, owner)]

        marked = list(self.marker.in_words(words, from_env_for))
        flag = ""
        for index, word in enumerate(words):
            head = ""
            if word.startswith("--"):
                flag, equals, word = word.partition("=")
                head = flag + equals
            whole = self._whole_value(owner, flag) if word else None
            if whole and word != whole.text:  # An adapter split the value, or added to its JSON.
                marked[index] = head + self.marker.mark(word, variable_for(flag[2:]))
        return marked

    def _file(self, path: str, text: str) -> str:
        """Return the text of a process's JSON or YAML file, with a placeholder for each secret."""
        from_env = [
            setting.value
            for place, settings in self._from_env.items()
            if _CONFIG in place
            for setting in settings
        ]
        load: Callable[[str], Any] = yaml.safe_load if path.endswith(".yaml") else json.loads
        try:
            data = load(text)
        except (ValueError, yaml.YAMLError):
            return self.marker.in_text("", text, from_env)
        marked = self.marker.in_data("", data, from_env)
        if marked == data:
            return text
        if path.endswith(".yaml"):
            return yaml.safe_dump(marked, sort_keys=False, allow_unicode=True, width=1 << 20)
        return json.dumps(marked, indent=1) + "\n"

    def sweep(self, sweep: Sweep) -> Sweep:
        """Return the sweep with a placeholder for each secret in its `aiperf_args`."""
        words = self.words(AIPERF_ARGS, sweep.aiperf_args)
        return sweep.model_copy(update={"aiperf_args": list(words)})

    def _container_options(self) -> dict[str, str] | None:
        options = self._plan.container_options
        if not (options and "container_args" in options):
            return options
        joined = self.marker.in_text(
            "", options["container_args"], self.from_env_at(CONTAINER_ARGS)
        )
        return options | {"container_args": joined}


def _credentials_inside(name: str, value: str) -> set[str]:
    """Find credentials inside a longer value, such as the password in a URL.

    A server may print such a part by itself.
    """
    marker = Marker()
    marker.in_text(name, value)
    return marker.credentials | set(filter(looks_random, re.findall(r"[\w+=-]+", value)))
