"""Rules for a file of flags that the engine reads through --config."""

import os
from collections.abc import Iterator

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.engines.settings import GroupSettings, each_complete_group
from orchestrator.spec.plan import Key
from orchestrator.spec.plan.rules import Finding, rule
from orchestrator.spec.schema.settings import CONFIG_FLAG

_CONFIG = Key("flag", CONFIG_FLAG)
_SOURCE = "the engine's argument parser"


@rule("config-unread", "note", _SOURCE, each_complete_group)
def config_unread(worker: GroupSettings) -> Iterator[Finding]:
    """orch cannot check the engine's `--config` file, because the file is not on this machine or
    its path is relative.

    The finding is a warning if the file is here but cannot be parsed.
    """
    path = worker.text(_CONFIG) or ""
    file = worker.draft.topology.engine_files.get(path)
    if not file:
        return
    origin = worker.origin(_CONFIG)
    remedy = (
        "Move the file's values into flags, so that orch checks them and stores them with the run."
    )
    if file.fault:
        yield Finding(
            f"the file's values were not checked: {file.fault}", remedy, origin, "warning"
        )
    elif not file.node:
        yield Finding(f"{path} is not on this machine, so it was not checked", remedy, origin)
    elif not os.path.isabs(path):
        message = (
            f"{path} is a relative path: orch checked the file in this folder, but the engine "
            "starts in another folder"
        )
        yield Finding(message, "Give the absolute path that the engine sees.", origin)


@rule("config-overridden", "warning", _SOURCE, each_complete_group)
def config_overridden(worker: GroupSettings) -> Iterator[Finding]:
    """The command line overrides a value in the engine's `--config` file.

    The finding is an error if orch must set that flag itself, as it does for the layout and the
    ports.
    """
    plan = worker.draft.plan
    engine = engine_for(plan.engine, plan.engine_version)
    argv = worker.ranks[0].argv
    file = worker.draft.topology.engine_files.get(worker.text(_CONFIG) or "")
    if not (file and file.node):
        return
    for spelling, written in file.flags.items():
        key = Key("flag", engine.flag_name(spelling))
        origin = file.node.origin(spelling)
        is_harmless = written in (False, "1", plan.model.name)
        if str(key) not in argv and key.name in engine.managed_flags and not is_harmless:
            message = f"orch sets {key} itself, because other processes rely on it"
            remedy = f"Change {engine.managed_flags[key.name]} instead."
            yield Finding(message, remedy, origin, "error")
        elif str(key) in argv and isinstance(written, str):
            in_command = (*argv, "")[argv.index(str(key)) + 1]
            is_address = key.name in ("host", "port")
            if written not in (in_command, plan.model.name):
                message = f"is not used, because the launch command has {key} {in_command}"
                yield Finding(
                    message,
                    "Remove the key from the --config file.",
                    origin,
                    "note" if is_address else None,
                )
