"""Finds a model's tokenizer: in a folder here, in the model's folder on a node, or on the hub."""

import functools
import posixpath
from pathlib import Path

from orchestrator.bench.vocabulary import (
    ReadFile,
    Vocabulary,
    load_vocabulary,
    simulated_vocabulary,
)
from orchestrator.bench.workloads import workload_of
from orchestrator.deploy.fleet import Node
from orchestrator.deploy.live import LiveDeployment
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.schema.sweep import Sweep

MAX_FILE_BYTES = 1 << 27


def vocabulary_for(sweep: Sweep, model: str, live: LiveDeployment | None = None) -> Vocabulary:
    """Raises InputError if there is no tokenizer that the sweep's requests can be made with."""
    vocabulary = None if sweep.tokenizer or not live else _of_deployment(live, sweep)
    vocabulary = vocabulary or named_vocabulary(sweep.tokenizer or model, sweep)
    workload_of(sweep).refuse_unbuildable(vocabulary, live.plan if live else None)
    return vocabulary


def _of_deployment(live: LiveDeployment, sweep: Sweep) -> Vocabulary | None:
    if live.record.simulated:
        return simulated_vocabulary()
    if not (folder := live.plan.model.host_folder):
        return None
    read = functools.partial(_from_node, live.fleet[live.plan.hosts[0]], folder)
    return load_vocabulary(live.plan.model.name, read, workload_of(sweep).template_use)


def named_vocabulary(name: str, sweep: Sweep) -> Vocabulary:
    """`name` is a folder, a tokenizer.json, a name on the hub, or "simulated"."""
    if name == "simulated":
        return simulated_vocabulary()
    path = Path(name).expanduser()
    is_local = path.exists() or name.startswith(("/", ".", "~"))
    read: ReadFile = functools.partial(_from_path, path) if is_local else _hub_reader(name)
    if found := load_vocabulary(name, read, workload_of(sweep).template_use):
        return found
    raise _not_found(name, "it has no tokenizer.json or tiktoken.model")


def _from_node(node: Node, folder: str, file: str) -> bytes | None:
    return node.read_file(posixpath.join(folder, file), MAX_FILE_BYTES) or None


def _from_path(path: Path, file: str) -> bytes | None:
    if path.is_file():  # it stands for the tokenizer of its kind, whatever it is called
        own = "tiktoken.model" if path.suffix == ".model" else "tokenizer.json"
        path, file = path.parent, path.name if file == own else file
    try:
        return (path / file).read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _not_found(str(path), str(error)) from None


def _hub_reader(name: str) -> ReadFile:
    from orchestrator.bench.hub import HubError, HubModel  # a slow import

    model = HubModel(name)
    refusals: list[str] = []

    def read(file: str) -> bytes | None:
        try:
            return model.file(file).read_bytes()
        except HubError as error:
            if file == "tiktoken.model":  # which is asked for last, so there is no tokenizer
                raise _not_found(name, refusals[0]) from None
            refusals.append(str(error))
            return None

    return read


def _not_found(name: str, why: str) -> InputError:
    return InputError.of(
        "no-tokenizer",
        f'no tokenizer for "{name}": {why}',
        "Pass --tokenizer with a hub name, or a folder with tokenizer.json or tiktoken.model.",
    )
