"""Finds a model's tokenizer: in a local folder, in the model's folder on a node, or on the hub."""

import functools
import posixpath
from pathlib import Path

from orchestrator.bench.tokenization.vocabulary import (
    ReadFile,
    TemplateUse,
    Vocabulary,
    load_vocabulary,
    simulated_vocabulary,
)
from orchestrator.deploy.fleet import Node
from orchestrator.deploy.live import LiveDeployment
from orchestrator.spec.diagnostics import InputError

MAX_FILE_BYTES = 1 << 27


def find_vocabulary(source: str | LiveDeployment, template_use: TemplateUse) -> Vocabulary:
    """Load the tokenizer of a deployment's model, or a named one. Raise InputError if none exists.

    A name is a folder, a tokenizer file, a model on the Hugging Face hub, or "simulated".
    """
    if isinstance(source, str):
        return _load_by_name(source, template_use)
    if source.record.simulated:
        return simulated_vocabulary()
    model = source.plan.model
    if model.host_folder:
        node = source.fleet[source.plan.hosts[0]]
        read = functools.partial(_read_on_node, node, model.host_folder)
        if vocabulary := load_vocabulary(model.name, read, template_use):
            return vocabulary
    return _load_by_name(model.name, template_use)


def _load_by_name(name: str, template_use: TemplateUse) -> Vocabulary:
    if name == "simulated":
        return simulated_vocabulary()
    path = Path(name).expanduser()
    is_local = path.exists() or name.startswith(("/", ".", "~"))
    read: ReadFile = functools.partial(_read_local, path) if is_local else _hub_reader(name)
    if vocabulary := load_vocabulary(name, read, template_use):
        return vocabulary
    raise _not_found(name, "it has no tokenizer.json or tiktoken.model")


def _read_on_node(node: Node, folder: str, file: str) -> bytes | None:
    return node.read_file(posixpath.join(folder, file), MAX_FILE_BYTES) or None


def _read_local(path: Path, file: str) -> bytes | None:
    """Return the named file of the model at `path`, or None if the model has no such file.

    `path` is the model's folder, or its tokenizer file under any name.
    """
    if path.is_file():
        usual_name = "tiktoken.model" if path.suffix == ".model" else "tokenizer.json"
        if file == usual_name:
            file = path.name
        path = path.parent
    try:
        return (path / file).read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _not_found(str(path), str(error)) from None


def _hub_reader(name: str) -> ReadFile:
    """Return a function that downloads one file of a model on the Hugging Face hub."""
    from orchestrator.bench.tokenization.hub import HubError, HubModel  # This import is slow.

    model = HubModel(name)
    errors: list[str] = []

    def read(file: str) -> bytes | None:
        try:
            return model.file(file).read_bytes()
        except HubError as error:
            # tiktoken.model is asked for only after tokenizer.json, whose error is the useful one.
            if file == "tiktoken.model":
                raise _not_found(name, errors[0]) from None
            errors.append(str(error))
            return None

    return read


def _not_found(name: str, why: str) -> InputError:
    return InputError.of(
        "no-tokenizer",
        f'no tokenizer for "{name}": {why}',
        "Pass --tokenizer with a hub name, or a folder with tokenizer.json or tiktoken.model.",
    )
