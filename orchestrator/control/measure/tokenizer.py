"""Finds a model's tokenizer: in a folder here, in the model's folder on a node, or on the hub."""

import functools
import posixpath
from pathlib import Path

from orchestrator.bench.vocabulary import (
    ReadFile,
    TemplateUse,
    Vocabulary,
    load_vocabulary,
    simulated_vocabulary,
)
from orchestrator.config.sweep import Sweep
from orchestrator.control.fleet import Fleet, Node
from orchestrator.diagnostics import InputError
from orchestrator.store.deployments import Deployment

MAX_FILE_BYTES = 1 << 27


def vocabulary_of(deployment: Deployment, fleet: Fleet, sweep: Sweep) -> Vocabulary:
    plan = deployment.plan
    if deployment.simulated and not sweep.tokenizer:
        return simulated_vocabulary()
    if not sweep.tokenizer and plan.model.host_folder:
        read = functools.partial(_from_node, fleet[plan.hosts[0]], plan.model.host_folder)
        if found := load_vocabulary(plan.model.name, read, _template_use(sweep)):
            return found
    return named_vocabulary(sweep.tokenizer or plan.model.name, sweep)


def named_vocabulary(name: str, sweep: Sweep) -> Vocabulary:
    """`name` is a folder, a tokenizer.json, a name on the hub, or "simulated"."""
    if name == "simulated":
        return simulated_vocabulary()
    path = Path(name).expanduser()
    is_local = path.exists() or name.startswith(("/", ".", "~"))
    read: ReadFile = functools.partial(_from_path, path) if is_local else _hub_reader(name)
    if found := load_vocabulary(name, read, _template_use(sweep)):
        return found
    raise _not_found(name, "it has no tokenizer.json")


def _template_use(sweep: Sweep) -> TemplateUse:
    """For chat the server applies the template, and only its length is of use here."""
    if sweep.trace:
        return "never"
    if sweep.endpoint == "chat":
        return "never" if sweep.chat_template is False else "if any"
    return "always" if sweep.chat_template else "never"


def _from_node(node: Node, folder: str, file: str) -> bytes | None:
    return node.read("read", 0, MAX_FILE_BYTES, path=posixpath.join(folder, file))[0] or None


def _from_path(path: Path, file: str) -> bytes | None:
    if path.is_file():
        path, file = path.parent, path.name if file == "tokenizer.json" else file
    try:
        return (path / file).read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _not_found(str(path), str(error)) from None


def _hub_reader(name: str) -> ReadFile:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def read(file: str) -> bytes | None:
        try:
            return Path(hf_hub_download(name, file)).read_bytes()
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            if isinstance(error, EntryNotFoundError | OSError) and file != "tokenizer.json":
                return None
            raise _not_found(name, f"the hub says: {str(error).splitlines()[0]}") from None

    return read


def _not_found(name: str, why: str) -> InputError:
    return InputError.of(
        "no-tokenizer",
        f'no tokenizer for "{name}": {why}',
        "Pass --tokenizer with a folder that holds tokenizer.json, or a name on the hub.",
    )
