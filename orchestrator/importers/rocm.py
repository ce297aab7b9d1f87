"""ROCm's catalogue of vLLM benchmarks, read as its runner reads it (ROCm/MAD, scripts/vllm)."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from orchestrator.adapters.engines import Engine, engine_for
from orchestrator.importers.source import (
    Foreign,
    Imported,
    KeyPath,
    as_written,
    inexpressible,
    line,
    read_source,
    shell_words,
    slug,
)
from orchestrator.spec.diagnostics import InputError, Origin, suggest
from orchestrator.spec.schema.values import VERSION_PATTERN, Text, whole_number
from orchestrator.spec.yaml.node import Bare, YamlNode
from orchestrator.spec.yaml.writer import write_yaml

RECIPE = "recipes/rocm-vllm.yaml"
ACCURACY_SAMPLES = 250

_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float8": "fp8", "float4": "fp4"}
_EXPERTS = "enable-expert-parallel"
_SPACED = BeforeValidator(lambda value: value.split() if isinstance(value, str) else value)
_Counts = Annotated[list[Annotated[int, whole_number(1, 1 << 22)]], _SPACED]
_SIZES = ("inp", "out", "max_concurrency", "num_prompts")


class _Entry(Foreign):
    benchmark: str = ""
    model: Annotated[list[str], _SPACED] = Field(default_factory=list)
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


class _Config(Foreign):
    serving: _Entry
    accuracy: _Entry | None = None
    ex: dict[str, Any] | None = None


class _Model(Foreign):
    describing = ("mad_tag", "url")

    model: Text
    model_repo: Text
    precision: Text = "unknown"
    config: _Config


class _Group(Foreign):
    describing = ("group", "tag")

    models: list[_Model]


class _Docker(Foreign):
    describing = ("docker_hub_url", "dockerfile")

    pull_tag: Text
    components: dict[str, Any] = Field(default_factory=dict)


class _Catalogue(Foreign):
    describing = ("configs",)  # It holds the anchors that the models use.

    dockers: Annotated[list[_Docker], Field(min_length=1)]
    model_groups: Annotated[list[_Group], Field(min_length=1)]


def import_rocm(path: Path) -> Imported:
    node, made = read_source(path), Imported()
    catalogue = made.read(_Catalogue, node)
    docker = catalogue.dockers[0]
    tagged = docker.pull_tag.rpartition(":")[2].partition("vllm_")[2]
    found = re.match(VERSION_PATTERN, str(docker.components.get("vLLM", tagged)))
    engine = engine_for("vllm", found and found[0])
    if not found:
        how = f"It is taken to be {engine.version}. Correct engine_version in {RECIPE}."
        made.mended("the image's vLLM version is not given", how, node.origin("dockers", 0))
    # The runner adds these to every server.
    flags = {"trust-remote-code": True, "swap-space": 16, "disable-uvicorn-access-log": True}
    if "swap-space" not in engine.catalog.flags:
        del flags["swap-space"]
        made.not_needed("the runner's --swap-space", f"vLLM {engine.catalog.version} has none.")
    made.files[RECIPE] = write_yaml(
        {"engine": "vllm", "engine_version": engine.version, "image": docker.pull_tag},
        {
            "flags": flags,
            "sweep": {"range_ratio": 1},
            "eval": {"task": "gsm8k", "limit": ACCURACY_SAMPLES},
        },
        comment=f"What every model of {path.name} shares. Written by `orch import rocm`.",
    )
    for other in catalogue.dockers[1:]:
        made.left_out(f"the image {other.pull_tag}", f"The first is used: see {RECIPE}.")
    for g, group in enumerate(catalogue.model_groups):
        for m, model in enumerate(group.models):
            at = ("model_groups", g, "models", m)
            try:
                _ModelImport(model, node, at, engine, made).write(path.name)
            except InputError as refusal:  # One model does not stop the others.
                made.diagnostics += refusal.diagnostics
    if any(model.config.ex for group in catalogue.model_groups for model in group.models):
        made.not_needed(
            "each model's ex", "ROCm's runner never reads it, so its results lack it too."
        )
    made.not_needed(
        "the runner's way of asking GSM8K, as completions of up to 2048 tokens",
        "orch asks through the chat endpoint, always with the chat template.",
    )
    return made


@dataclass
class _ModelImport:
    model: _Model
    node: YamlNode
    at: KeyPath
    engine: Engine
    made: Imported

    def write(self, source: str) -> None:
        model, serving = self.model, self.model.config.serving
        name = slug(model.model_repo.rpartition("/")[2])
        if f"{name}.yaml" in self.made.files:
            name = f"{name}-{len(self.made.files)}"
        self._check_entries()
        base = self._settings(serving, "serving")
        layout = "TEP" if base["flags"].pop(_EXPERTS, None) else "TP"
        axes: dict[str, list[Any]] = {
            "server.parallel": [f"{layout}{tp}" for tp in serving.tp or [1]],
            "sweep.isl": serving.inp,
            "sweep.osl": serving.out,
            "sweep.num_prompts": serving.num_prompts,
        }
        sweep = {k[6:]: v[0] for k, v in axes.items() if k.startswith("sweep.") and len(v) == 1}
        self.made.files[f"{name}.yaml"] = write_yaml(
            {"name": name, "description": model.model, "extends": RECIPE},
            {"model": model.model_repo, "labels": {"model": name, "precision": self._precision()}},
            {
                "server": {"parallel": axes["server.parallel"][0]},
                "sweep": sweep | {"concurrency": serving.max_concurrency or [1]},
                "matrix": {key: list(dict.fromkeys(v)) for key, v in axes.items() if len(v) > 1},
            },
            base,
            {"cases": list(self._cases(base, layout))},
            comment=f"From {source}, by `orch import rocm`.",
        )

    def _origin(self, *path: str) -> Origin:
        return line(self.node, *self.at, *path)

    def _check_entries(self) -> None:
        name, serving = self.model.model, self.model.config.serving
        for key in (x for x in ("inp", "out", "max_concurrency") if not getattr(serving, x)):
            message, origin = f"{name}: its serving entry has no {key}", self._origin("config")
            self.made.mended(message, "Check the sweep that it gets.", origin)
        for mode, entry in (("serving", serving), ("accuracy", self.model.config.accuracy)):
            if not entry:
                continue
            origin, tp = self._origin("config", mode), (serving.tp or [1])[0]
            if entry.benchmark not in ("", mode):
                what = f"{name}'s {mode} entry, whose benchmark is {entry.benchmark}"
                raise inexpressible(what, f"Only {mode} can be imported there.", origin)
            if not entry.tp:
                message = f"{name}: its {mode} entry has no tp, at which ROCm's runner stops"
                self.made.mended(message, f"It gets tp {tp}.", origin)
            elif entry.tp != serving.tp:
                self.made.left_out(f"{name}'s own tp for accuracy", f"It gets tp {tp}.", origin)
            if entry.model and self.model.model_repo not in entry.model:
                message = f"{name}: its {mode} entry does not list {self.model.model_repo}"
                self.made.mended(message, "Its settings are used all the same.", origin)
            self._check_load(entry, mode, origin)

    def _check_load(self, entry: _Entry, mode: str, origin: Origin) -> None:
        name = self.model.model
        for key in entry.bench_args:
            # orch's evaluation always applies the chat template.
            if (mode, key) != ("accuracy", "apply_chat_template"):
                self.made.left_out(f"{name}'s client option {key}", origin=origin)
        for key in (key for key in _SIZES if mode == "accuracy" and getattr(entry, key)):
            self.made.not_needed(f"{name}'s {key} for accuracy", "It sizes no evaluation.", origin)
        for arch, override in entry.arch_overrides.items():
            given = override.model_fields_set & _Entry.model_fields.keys()
            for key in override.bench_args:
                self.made.left_out(f"{name}'s client option {key} for {arch}", origin=origin)
            for key in sorted(given - {"dtype", "env", "extra_args", "bench_args"}):
                if getattr(override, key) != getattr(entry, key):
                    self._differs(key, mode, arch, "A case holds only flags and variables.")

    def _differs(self, key: str, mode: str, arch: str | None, why: str) -> None:
        """Refuses to benchmark another launch. An evaluation is of the launch that is served."""
        what = f"{self.model.model}'s own {key} for {arch or mode}"
        if mode == "serving":
            remedy = f"{why} Import a copy that has {arch}'s values in the entry itself."
            raise inexpressible(what, remedy, self._origin("config", mode, "arch_overrides"))
        self.made.left_out(what, "That of the serving entry is used.", self._origin("config", mode))

    def _precision(self) -> str:
        given = self.model.precision
        label = _PRECISIONS.get(given, given)
        named = re.search(r"(?<![a-z])(?:mx)?(fp[48])", self.model.model_repo.lower())
        if named and named[1] != label:
            message = f"{self.model.model_repo} is {named[1].upper()}, and labelled {given}"
            self.made.mended(message, f"Its label is now {named[1]}.", self._origin("precision"))
        return named[1] if named else label

    def _cases(self, base: dict[str, dict[str, Any]], layout: str) -> Iterator[dict[str, Any]]:
        """Each holds only what differs from the cases before it that also apply."""
        config = self.model.config
        earlier: list[dict[str, Any]] = []
        entries = {"serving": config.serving, "accuracy": config.accuracy}
        archs = dict.fromkeys(
            a for entry in entries.values() if entry for a in entry.arch_overrides
        )
        for mode, entry in ((mode, entry) for mode, entry in entries.items() if entry):
            for arch in (None, *archs):
                when = {"mode": mode} if mode == "accuracy" else {}
                when |= {"gpu_arch": arch} if arch else {}
                override = entry.arch_overrides.get(arch or "") or _Entry()
                given = override.model_fields_set & _Entry.model_fields.keys()
                changes = {key: getattr(override, key) for key in given}
                wanted = self._settings(entry.model_copy(update=changes), mode)
                if bool(wanted["flags"].pop(_EXPERTS, None)) != (layout == "TEP"):
                    self._differs(_EXPERTS, mode, arch, "A case cannot change the layout.")
                case: dict[str, Any] = {"when": when}
                for section, values in wanted.items():
                    so_far = dict(base[section])
                    for other in (c for c in earlier if c["when"].items() <= when.items()):
                        so_far |= other.get(section, {})
                    keys = dict.fromkeys([*so_far, *values])
                    if differing := {
                        k: values.get(k) for k in keys if values.get(k) != so_far.get(k)
                    }:
                        case[section] = differing
                if len(case) > 1:
                    earlier.append(case)
                    yield case

    def _settings(self, entry: _Entry, mode: str) -> dict[str, dict[str, Any]]:
        flags: dict[str, Any] = {"dtype": entry.dtype} if entry.dtype else {}
        for key, value in entry.extra_args.items():
            origin = self._origin("config", mode, "extra_args", key)
            if isinstance(value, Bare) and value.lower() == "false":
                message = f"{key} is false, and ROCm's runner would pass it as if it were true"
                self.made.mended(message, "It is left out.", origin)
            elif self._has_value(key, value, origin):
                flags[self.engine.flag_name(key.lstrip("-"))] = _flag_value(value, origin)
        env: dict[str, Any] = {}
        for name, value in entry.env.items():
            origin = self._origin("config", mode, "env", name)
            if self._has_value(name, value, origin) and (meant := self._variable(name, origin)):
                env[meant] = entry.env.get(meant, value)  # The name that vLLM reads wins.
        return {"flags": flags, "env": env}

    def _has_value(self, name: str, value: object, origin: Origin) -> bool:
        if value is None:
            message = f'{name} has no value, and ROCm\'s runner would pass the word "None"'
            self.made.mended(message, "It is left out.", origin)
        return value is not None

    def _variable(self, name: str, origin: Origin) -> str | None:
        """A merely similar name may switch another kernel, so only a lost ROCM_ is put back."""
        known = self.engine.catalog.variables
        if name in known or not name.startswith("VLLM_"):
            return name
        meant = name.replace("VLLM_", "VLLM_ROCM_", 1)
        left_out = f"It is left out. {suggest(name, known)}".strip()
        how = f"It is taken to mean {meant}." if meant in known else left_out
        self.made.mended(f"vLLM never reads {name}", how, origin)
        return meant if meant in known else None


def _flag_value(value: Any, origin: Origin) -> Any:
    if isinstance(value, Bare) and value.lower() == "true":
        return True
    if not isinstance(value, str) or value.lstrip().startswith("["):
        return value
    if not value.lstrip().startswith("{"):  # The runner's shell splits it into words.
        words = shell_words(value, origin)
        return value if words in ([], [value]) else list(map(as_written, words))
    # The file escapes JSON's quotes for the shell that its runner uses.
    for text in (value, value.replace('\\"', '"')):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            continue
    return value
