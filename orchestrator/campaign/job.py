"""Packs a campaign's files and options for a job that runs later, without their secrets."""

import functools
import json
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.results.store.files import encode_document, read_document
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.files import FileCache
from orchestrator.spec.loading.overrides import Override
from orchestrator.spec.secrets.marks import Marker, as_template
from orchestrator.spec.yaml.serialization import deserialize_node


@dataclass(frozen=True)
class _Frozen:
    files: dict[str, Any]


def encode_frozen_files(files: Mapping[str, Any]) -> str:
    """Return the serialized input files as one line of JSON, to be put in a job's script."""
    return encode_document(_Frozen(dict(files)), indent=-1).decode().strip()


def read_frozen_files(path: str | os.PathLike[str]) -> FileCache:
    """Read the input files that `encode_frozen_files` has put in a job's script."""
    frozen = read_document(Path(path), _Frozen, "Submit the job again.").files
    return FileCache({name: deserialize_node(node) for name, node in frozen.items()})


def without_secrets(
    changes: Sequence[Override], env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Gives options that read each secret from the environment, and `env` with those added."""
    marker, options = Marker({**os.environ, **env}), []
    for change in changes:
        texts = list(change.node.texts())
        marked = marker.in_data("", change.node.literal())
        if marked == change.node.literal():
            options.append(change.option)
            continue
        path, key = texts[0][0], change.option.removeprefix("--set=").partition("=")[0]
        if len(texts) > 1 or ".".join(map(str, path)) != key.strip():
            message = f"the option for {key} would put a secret in the job's script"
            remedy = "Export it, and write !env NAME in its place."
            raise InputError.of("bad-value", message, remedy)
        template = as_template(functools.reduce(operator.getitem, path, marked))
        is_name = template.isidentifier()
        options.append(f"--set={key}=!env {template if is_name else json.dumps(template)}")
    return options, {**env, **marker.secrets}
