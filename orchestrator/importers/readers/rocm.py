"""Reads ROCm's catalogue of vLLM benchmarks as its runner does (ROCm/MAD, scripts/vllm).

Each model of the catalogue has a serving entry, which is its benchmark, and may have an accuracy
entry. An entry may override its settings for a GPU architecture. The serving entry becomes the
topology, and the accuracy entry and the overrides become its `cases`.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from orchestrator.adapters.engines import Engine, engine_for
from orchestrator.importers.description import (
    Case,
    Description,
    Evaluation,
    Labels,
    Launch,
    RecipeFile,
    Report,
    Settings,
    TopologyFile,
    WorkerGroup,
    Workload,
    inexpressible,
)
from orchestrator.importers.engine_flags import (
    VLLM_LAYOUT_FLAGS,
    as_scalar,
    describe_workers,
    split_words,
)
from orchestrator.importers.readers.sources import (
    KeyPath,
    SourceSchema,
    line_of,
    parse_source,
    read_source,
    slug,
)
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.schema.values import VERSION_PATTERN, Text, whole_number
from orchestrator.spec.yaml.node import Bare, YamlNode

_RECIPE_PATH = "recipes/rocm-vllm.yaml"
_ACCURACY_SAMPLES = 250
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float8": "fp8", "float4": "fp4"}

_SPLIT_ON_SPACES = BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)
_Counts = Annotated[list[Annotated[int, whole_number(1, 1 << 22)]], _SPLIT_ON_SPACES]


class _Entry(SourceSchema):
    benchmark: str = ""
    model: Annotated[list[str], _SPLIT_ON_SPACES] = Field(default_factory=list)
    tp: _Counts | None = None
    inp: _Counts = Field(default_factory=list)
    out: _Counts = Field(default_factory=list)
    max_concurrency: _Counts = Field(default_factory=list)
    num_prompts: _Counts = Field(default_factory=list)
    dtype: Text | None = None
    env: dict[str, Any] = Field(default_factory=dict)
    extra_args: dict[str, Any] = Field(default_factory=dict)
    bench_args: dict[str, Any] = Field(default_factory=dict)
    arch_overrides: dict[str, "_Entry"] = Field(default_factory=dict)

    @property
    def stated_keys(self) -> set[str]:
        """The known keys that ROCm's YAML file sets for this serving or accuracy benchmark."""
        return self.model_fields_set & _Entry.model_fields.keys()

    def for_arch(self, arch: str | None) -> "_Entry":
        """Return this ROCm benchmark's settings with any `arch_overrides` for `arch` applied."""
        override = self.arch_overrides.get(arch or "") or _Entry()
        return self.model_copy(update={key: getattr(override, key) for key in override.stated_keys})


class _Config(SourceSchema):
    serving: _Entry
    accuracy: _Entry | None = None
    ex: dict[str, Any] | None = None

    @property
    def entries(self) -> dict[str, _Entry]:
        """A ROCm model's benchmarks by name: "serving" and, if it has one, "accuracy"."""
        return {"serving": self.serving} | ({"accuracy": self.accuracy} if self.accuracy else {})


class _Model(SourceSchema):
    ignored_keys = ("mad_tag", "url")

    model: Text
    model_repo: Text
    precision: Text = "unknown"
    config: _Config


class _ModelGroup(SourceSchema):
    ignored_keys = ("group", "tag")

    models: list[_Model]


class _Docker(SourceSchema):
    ignored_keys = ("docker_hub_url", "dockerfile")

    pull_tag: Text
    components: dict[str, Any] = Field(default_factory=dict)


class _Catalogue(SourceSchema):
    ignored_keys = ("configs",)  # This key holds the YAML anchors that the models use.

    dockers: Annotated[list[_Docker], Field(min_length=1)]
    model_groups: Annotated[list[_ModelGroup], Field(min_length=1)]


def read_rocm(path: Path) -> Description:
    """Import ROCm's YAML list of vLLM benchmarks at `path`, as one topology for each model.

    The settings that all models share go into one more file, which the topologies extend.
    """
    description = Description("rocm")
    report = description.report
    node = read_source(path)
    catalogue = parse_source(_Catalogue, node, report)
    docker, *other_dockers = catalogue.dockers
    engine = _engine_in(docker, node.origin("dockers", 0), report)
    comment = f"What every model of {path.name} shares. Written by `orch import rocm`."
    description.recipes[_RECIPE_PATH] = RecipeFile(
        comment, _runner_settings(docker, engine, report)
    )
    for other in other_dockers:
        report.left_out(
            f"the image {other.pull_tag}",
            f"The catalogue's first image is used: see {_RECIPE_PATH}.",
        )

    topologies = description.topologies
    for key_path, model in _models(catalogue):
        name = slug(model.model_repo.rpartition("/")[2])
        if any(topology.path == f"{name}.yaml" for topology in topologies):
            name += f"-{len(topologies) + 1}"
        try:
            launch = _ModelReader(model, node, key_path, engine, report).describe(name)
        except InputError as error:
            report.refused(error)
        else:
            topologies.append(TopologyFile(f"{name}.yaml", path.name, [launch]))

    if any(model.config.ex for _, model in _models(catalogue)):
        why = "ROCm's runner never reads the key ex, so ROCm's results do not use it either."
        report.not_needed("each model's ex", why)
    report.not_needed(
        "the runner's way of asking GSM8K, as completions of up to 2048 tokens",
        "orch asks through the chat endpoint, always with the chat template.",
    )
    return description


def _models(catalogue: _Catalogue) -> Iterator[tuple[KeyPath, _Model]]:
    for group_index, group in enumerate(catalogue.model_groups):
        for index, model in enumerate(group.models):
            yield ("model_groups", group_index, "models", index), model


def _engine_in(docker: _Docker, origin: Origin, report: Report) -> Engine:
    """Return vLLM at the version that the image's list of components, or else its tag, states."""
    in_tag = docker.pull_tag.rpartition(":")[2].partition("vllm_")[2]
    if match := re.match(VERSION_PATTERN, str(docker.components.get("vLLM", in_tag))):
        return engine_for("vllm", match[0])
    engine = engine_for("vllm", None)
    fix = (
        f"The import assumed {engine.version}. "
        f"If that is wrong, correct engine_version in {_RECIPE_PATH}."
    )
    report.source_fault("the image's vLLM version is not given", fix, origin)
    return engine


def _runner_settings(docker: _Docker, engine: Engine, report: Report) -> Launch:
    """Return the settings that ROCm's script for running vLLM benchmarks gives every model."""
    flags = {"trust-remote-code": True, "swap-space": 16, "disable-uvicorn-access-log": True}
    if "swap-space" not in engine.catalog.flags:
        del flags["swap-space"]
        report.not_needed(
            "the runner's --swap-space", f"vLLM {engine.catalog.version} has no such flag."
        )
    return Launch(
        engine="vllm",
        engine_version=engine.version,
        image=docker.pull_tag,
        flags=flags,
        sweep=Workload(range_ratio=1),
        eval=Evaluation("gsm8k", limit=_ACCURACY_SAMPLES),
    )


class _ServerSettings(NamedTuple):
    """The flags and environment variables that one of ROCm's benchmarks passes to vLLM."""

    layout_flags: Settings  # The flags that become `parallel`.
    flags: Settings
    env: Settings


@dataclass
class _ModelReader:
    """Converts one model in ROCm's YAML list of vLLM benchmarks into a topology's settings."""

    model: _Model
    catalogue: YamlNode
    key_path: KeyPath  # The place of the model in the catalogue.
    engine: Engine
    report: Report

    def describe(self, name: str) -> Launch:
        """Return the topology settings for one model in ROCm's list of benchmarks.

        A key with several values, such as `tp`, becomes an axis of a matrix, so that each is run.
        """
        serving = self.model.config.serving
        self._check_entries()
        settings = self._server_settings(serving, "serving")
        servers = [self._server(tp, settings.layout_flags) for tp in serving.tp or [1]]
        axes: dict[str, list[Any]] = {
            "server.parallel": [server.parallel for server in servers],
            "sweep.isl": serving.inp,
            "sweep.osl": serving.out,
            "sweep.num_prompts": serving.num_prompts,
        }
        return Launch(
            name=name,
            description=self.model.model,
            extends=[_RECIPE_PATH],
            model=self.model.model_repo,
            labels=Labels(model=name, precision=self._precision()),
            env=settings.env,
            flags=settings.flags,
            groups={"server": servers[0]},
            sweep=Workload(
                isl=_only_value(serving.inp),
                osl=_only_value(serving.out),
                num_prompts=_only_value(serving.num_prompts),
                concurrency=serving.max_concurrency or [1],
            ),
            matrix={key: list(dict.fromkeys(axis)) for key, axis in axes.items() if len(axis) > 1},
            cases=self._cases(settings),
        )

    def _origin(self, *path: str) -> Origin:
        return line_of(self.catalogue, *self.key_path, *path)

    def _server(self, tp: int, layout_flags: Settings) -> WorkerGroup:
        origin = self._origin("config", "serving")
        flags = {"tensor-parallel-size": tp} | layout_flags
        return describe_workers(self.engine, flags, lambda name: origin)

    def _check_entries(self) -> None:
        """Warn of keys that a ROCm model's serving and accuracy benchmarks lack or disagree on.

        Raise InputError if either section's `benchmark` key names another kind of benchmark.
        """
        name, serving = self.model.model, self.model.config.serving
        for key in ("inp", "out", "max_concurrency"):
            if not getattr(serving, key):
                message = f"{name}: its serving entry has no {key}"
                fix = "Check the sweep in the model's topology."
                self.report.source_fault(message, fix, self._origin("config"))
        tp_fix = f"The topology uses tp {(serving.tp or [1])[0]}."
        for mode, entry in self.model.config.entries.items():
            origin = self._origin("config", mode)
            if entry.benchmark not in ("", mode):
                what = f"{name}'s {mode} entry, whose benchmark is {entry.benchmark}"
                raise inexpressible(what, f"Only {mode} can be imported there.", origin)
            if not entry.tp:
                message = f"{name}: its {mode} entry has no tp, so ROCm's runner would stop"
                self.report.source_fault(message, tp_fix, origin)
            elif entry.tp != serving.tp:
                self.report.left_out(f"{name}'s own tp for accuracy", tp_fix, origin)
            if entry.model and self.model.model_repo not in entry.model:
                message = f"{name}: its {mode} entry does not list {self.model.model_repo}"
                self.report.source_fault(message, "The entry's settings are used anyway.", origin)
            self._report_client_settings(entry, mode, origin)
            self._check_arch_overrides(entry, mode, origin)

    def _report_client_settings(self, entry: _Entry, mode: str, origin: Origin) -> None:
        name = self.model.model
        for key in entry.bench_args:
            # orch's evaluation always applies the chat template.
            if (mode, key) != ("accuracy", "apply_chat_template"):
                self.report.left_out(f"{name}'s client option {key}", origin=origin)
        for key in ("inp", "out", "max_concurrency", "num_prompts"):
            if mode == "accuracy" and getattr(entry, key):
                what = f"{name}'s {key} for accuracy"
                self.report.not_needed(what, "An accuracy test does not use this key.", origin)

    def _check_arch_overrides(self, entry: _Entry, mode: str, origin: Origin) -> None:
        for arch, override in entry.arch_overrides.items():
            for key in override.bench_args:
                what = f"{self.model.model}'s client option {key} for {arch}"
                self.report.left_out(what, origin=origin)
            for key in sorted(override.stated_keys - {"dtype", "env", "extra_args", "bench_args"}):
                if getattr(override, key) != getattr(entry, key):
                    self._reject_override(key, mode, arch, "A case holds only flags and variables.")

    def _reject_override(self, key: str, mode: str, arch: str | None, why: str) -> None:
        """Refuse a ROCm benchmark's key that varies by mode or GPU in a way that no topology can.

        If `mode` is "serving", raise InputError, because another deployment would be measured. For
        "accuracy" only warn, because orch evaluates the deployment that it serves.
        """
        what = f"{self.model.model}'s own {key} for {arch or mode}"
        if mode == "serving":
            remedy = f"{why} Import a copy that has {arch}'s values in the entry itself."
            raise inexpressible(what, remedy, self._origin("config", mode, "arch_overrides"))
        origin = self._origin("config", mode)
        self.report.left_out(what, "The serving entry's value is used.", origin)

    def _precision(self) -> str:
        """Return the model's precision: FP8 or FP4 if its name says so, or else ROCm's label."""
        stated = self.model.precision
        label = _PRECISIONS.get(stated, stated)
        match = re.search(r"(?<![a-z])(?:mx)?(fp[48])", self.model.model_repo.lower())
        if not match or match[1] == label:
            return label
        message = f"{self.model.model_repo} is {match[1].upper()}, and labelled {stated}"
        self.report.source_fault(
            message, f"The topology labels it {match[1]}.", self._origin("precision")
        )
        return match[1]

    def _cases(self, serving: _ServerSettings) -> list[Case]:
        """Return a ROCm model's conditional settings for each benchmark mode and GPU architecture.

        Each case holds only what differs from `serving` and from the earlier cases that also apply.
        """
        entries = self.model.config.entries
        archs = dict.fromkeys(arch for entry in entries.values() for arch in entry.arch_overrides)
        cases: list[Case] = []
        for mode, entry in entries.items():
            for arch in (None, *archs):
                wanted = self._server_settings(entry.for_arch(arch), mode)
                for flag in _changes(serving.layout_flags, wanted.layout_flags):
                    self._reject_override(flag, mode, arch, "A case cannot change the layout.")
                when = {"mode": mode} if mode == "accuracy" else {}
                if arch:
                    when["gpu_arch"] = arch
                flags, env = dict(serving.flags), dict(serving.env)
                for earlier in cases:
                    if earlier.when.items() <= when.items():
                        flags |= earlier.flags
                        env |= earlier.env
                cases.append(Case(when, _changes(flags, wanted.flags), _changes(env, wanted.env)))
        return cases

    def _server_settings(self, entry: _Entry, mode: str) -> _ServerSettings:
        flags: Settings = {"dtype": entry.dtype} if entry.dtype else {}
        for key, value in entry.extra_args.items():
            origin = self._origin("config", mode, "extra_args", key)
            if value is None:
                self._report_missing_value(key, origin)
            elif isinstance(value, Bare) and value.lower() == "false":
                message = f"{key} is false, and ROCm's runner would pass it as if it were true"
                self.report.source_fault(message, "The topology leaves it out.", origin)
            else:
                flags[self.engine.flag_name(key.lstrip("-"))] = _flag_value(value, origin)
        env: Settings = {}
        for name, value in entry.env.items():
            origin = self._origin("config", mode, "env", name)
            if value is None:
                self._report_missing_value(name, origin)
            elif corrected := self._correct_variable(name, origin):
                # If the entry has both spellings, the one that vLLM reads wins.
                env[corrected] = entry.env.get(corrected, value)
        layout_flags = {name: flags.pop(name) for name in VLLM_LAYOUT_FLAGS if name in flags}
        return _ServerSettings(layout_flags, flags, env)

    def _report_missing_value(self, name: str, origin: Origin) -> None:
        message = f'{name} has no value, and ROCm\'s runner would pass the word "None"'
        self.report.source_fault(message, "The topology leaves it out.", origin)

    def _correct_variable(self, name: str, origin: Origin) -> str | None:
        """Return the name under which to set a variable, or None if vLLM would never read it.

        The only correction is to insert a missing ROCM_, because a name that is merely similar
        may switch another kernel.
        """
        known = self.engine.catalog.variables
        if name in known or not name.startswith("VLLM_"):
            return name
        message = f"vLLM never reads {name}"
        corrected = name.replace("VLLM_", "VLLM_ROCM_", 1)
        if corrected in known:
            self.report.source_fault(message, f"The topology sets {corrected} instead.", origin)
            return corrected
        self.report.source_fault(
            message, f"The topology leaves it out. {suggest(name, known)}".strip(), origin
        )
        return None


def _only_value(values: list[int]) -> int | None:
    return values[0] if len(values) == 1 else None


def _changes(before: Settings, after: Settings) -> Settings:
    """Return the settings that turn `before` into `after`. A value of None removes a setting."""
    return {name: after.get(name) for name in before | after if after.get(name) != before.get(name)}


def _flag_value(value: Any, origin: Origin) -> Any:
    """Return a value of a ROCm benchmark's `extra_args` as vLLM receives it from the shell."""
    if isinstance(value, Bare) and value.lower() == "true":
        return True
    if not isinstance(value, str) or value.lstrip().startswith("["):
        return value
    if not value.lstrip().startswith("{"):
        words = split_words(value, origin)
        return value if words in ([], [value]) else [as_scalar(word) for word in words]
    # The catalogue escapes JSON's quotes for the runner's shell.
    for text in (value, value.replace('\\"', '"')):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            continue
    return value
