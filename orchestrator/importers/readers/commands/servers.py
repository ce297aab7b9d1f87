"""Reads the command of one server, with its --config file, and describes it as workers."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.adapters.engines import Engine, engine_for
from orchestrator.adapters.engines.vllm.connectors import (
    EXTRA_CONFIG,
    KV_TRANSFER_CONFIG,
    NIXL,
    ROUTER_NAMES,
)
from orchestrator.adapters.engines.vllm.data_parallel import EXTERNAL_BALANCING
from orchestrator.importers.description import Report, WorkerGroup
from orchestrator.importers.engine_flags import (
    PER_PROCESS_FLAGS,
    SIZE_FLAGS,
    Flags,
    Word,
    as_map_or_scalar,
    describe_workers,
    parse_flags,
    version_in_image,
)
from orchestrator.importers.readers.commands.programs import Call, Program
from orchestrator.importers.readers.commands.resolver import GPU_SELECTORS, Resolver
from orchestrator.importers.readers.commands.shell.variables import is_known
from orchestrator.importers.readers.sources import line_of, read_source
from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.schema.settings import CONFIG_FLAG, LaunchSettings
from orchestrator.spec.schema.validation import validate
from orchestrator.spec.schema.values import UNKNOWN_VERSION, Role, parse_count
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.reader import read_text

_RANK_FLAGS = ("node-rank", "data-parallel-start-rank", "data-parallel-rank")
_PLACEMENT_FLAGS = (*PER_PROCESS_FLAGS, "base-gpu-id", "data-parallel-rank")
_ROLE_FLAGS = ("disaggregation-mode", "is-prefill-worker", "is-decode-worker")
# These fields of vLLM's JSON flags hold one worker's addresses.
_ADDRESS_FIELDS = {
    "engine_id", "kv_ip", "kv_port", "kv_rank", "proxy_ip", "proxy_port", "proxy_ping_port",
    "http_port", "handshake_port", "notify_port", "endpoint",
}  # fmt: skip
_KV_ROLES: Mapping[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}
_TUNING_WRAPPER = re.compile(r"numactl|taskset|nsys|rocprof\w*")


@dataclass(frozen=True, eq=False)
class Server:
    """A command that starts an engine, which is a whole worker or one node of a worker."""

    call: Call
    engine: Engine
    flags: Flags  # The command's own flags, and those of its --config file.
    model: str | None  # The model's name may hold unknowns.

    @property
    def is_follower(self) -> bool:
        """Whether this is a later node or rank of a worker whose first one is another command."""
        ranks = (parse_count(self.flags.first_word(name)) for name in _RANK_FLAGS)
        return any(ranks) or "headless" in self.flags

    @property
    def spans_nodes(self) -> bool:
        """Whether the command is one of several that together make one worker."""
        return any(name in self.flags for name in ("nnodes", *_RANK_FLAGS))

    @property
    def gpu_selection(self) -> str | None:
        """The text with which the command picks its GPUs, or None if it picks none."""
        wrappers = self.call.wrappers
        selections = [wrappers.variables.get(name) for name in GPU_SELECTORS]
        selections += [word for word in wrappers.words if re.match(r'(--gpus=)?"?device=', word)]
        selections.append(self.flags.first_word("base-gpu-id"))
        return next((text for text in selections if text is not None), None)

    @property
    def placement(self) -> tuple[object, ...]:
        """A key that is equal for two server commands only if they start the very same worker.

        That happens when a shell script has the same command in two branches. If the port, the GPUs
        or the host could not be resolved, the key equals no other.
        """
        wrappers = self.call.wrappers
        place = (self.flags.first_word("port"), self.gpu_selection, wrappers.ssh_target)
        if not is_known(*filter(None, place)):
            return (id(self),)
        return (*map(self.flags.first_word, _PLACEMENT_FLAGS), self.gpu_selection, *wrappers.words)

    @property
    def host(self) -> str | None:
        """A text that tells the server's host apart, or None if it seems to be the script's own."""
        address = self.flags.first_word("host") or "localhost"
        is_local = re.fullmatch(r"localhost|0\.0\.0\.0|::|127\..*", address) or not is_known(
            address
        )
        return self.call.wrappers.ssh_target or (None if is_local else address)

    @property
    def transfers_kv(self) -> bool:
        """Whether vLLM's connector moves KV between workers. Other connectors offload or cache."""
        return bool(re.search("Nixl|MoRIIO|MooncakeConnector", self._connector_text))

    @property
    def stated_role(self) -> Role | None:
        """The role that the command's own flags give it, or None if they give it none."""
        for role in ("prefill", "decode"):
            has_mode = self.flags.words.get("disaggregation-mode") == [role]
            if has_mode or f"is-{role}-worker" in self.flags:
                return role
        match = re.search(r"kv[_-]role\W+(\w+)", self._connector_text)
        return _KV_ROLES.get(match[1]) if match else None

    @property
    def _connector_text(self) -> str:
        """vLLM's flags for its KV connector, as one text to search in."""
        flags = self.flags.words.items()
        return " ".join(
            f"{name} {words}" for name, words in flags if KV_TRANSFER_CONFIG.name in name
        )

    def describe(self, resolver: Resolver) -> WorkerGroup:
        """Return the workers that this one command starts, and report what they cannot keep."""
        skipped = [*_PLACEMENT_FLAGS, *_ROLE_FLAGS]
        if self.call.program.is_dynamo:
            skipped.append("request-plane")
        settings = resolver.flags(_without_addresses(self.flags), skipped)
        if "data-parallel-rank" in self.flags:
            settings[EXTERNAL_BALANCING.name] = True

        sizes = [name for name in settings if name in SIZE_FLAGS]
        unresolved_sizes = None
        if not all(is_known(*self.flags.words[name]) for name in sizes):
            unresolved_sizes = ", ".join(f"{name} {settings.pop(name)}" for name in sizes)
        group = describe_workers(self.engine, settings, self._origin_of)
        group.unresolved_sizes = unresolved_sizes
        if group.workers > 1:
            message = f"dp-size {group.workers} makes whole copies of the model in one server"
            origin = self._origin_of("dp-size")
            resolver.report.source_fault(message, "Each copy becomes a separate worker.", origin)
        _report_wrappers(self.call, resolver.report)
        group.env = resolver.env(self.call)
        return group

    def _origin_of(self, flag: str) -> Origin:
        return self.flags.origins.get(flag, self.call.origin)


def read_server(call: Call, resolver: Resolver) -> Server:
    """Parse a server's call: find its engine's version, its flags and its model."""
    name = call.program.name
    version = version_in_image(call.wrappers.image or "", name)
    if not version:
        # Only SGLang 1.0 and later have this flag, and there it decides the layout.
        version = (
            "1.0" if any("--attn-dp-size" in word.text for word in call.words) else UNKNOWN_VERSION
        )
    engine = engine_for(name, version)
    flags = call.parse_flags(engine)
    has_own_loose_word = bool(flags.loose)  # A word left over in a --config file is not the model.
    if path := flags.first_word(CONFIG_FLAG):
        flags = _merge_config_file(flags, path, call, engine, resolver)
    model = flags.first_word("model", "model-path")
    if has_own_loose_word and model in (None, flags.loose[0].text):  # As in `vllm serve MODEL`.
        model = flags.loose.pop(0).text
    return Server(call, engine, flags, model)


def config_file_call(config: YamlNode) -> Call:
    """Return the server command that is equivalent to a vLLM or SGLang --config file.

    The file does not name its engine, so the engine that knows more of its keys is chosen.
    """

    def known_keys(name: str) -> int:
        engine = engine_for(name, None)
        return sum(engine.flag_name(key) in engine.catalog.flags for key in config.plain())

    program = Program("server", max(("vllm", "sglang"), key=known_keys))
    return Call(program, Origin(config.file), _config_words(config))


def _config_words(config: YamlNode) -> list[Word]:
    """Return the words of a command line that mean the same as an engine's --config file."""
    settings = validate(LaunchSettings, YamlNode({"flags": config}, config.file)).flags
    words = []
    for name, value in settings.items():
        flag = f"--{name.removeprefix('--')}"
        match value:
            case None:
                texts = []
            case True:
                texts = [flag]
            case tuple():
                texts = [flag, *value]
            case dict():
                texts = [f"{flag}={json.dumps(value, ensure_ascii=False)}"]
            case _:
                texts = [f"{flag}={value}"]
        words += [Word(text, line_of(config, name)) for text in texts]
    return words


def _merge_config_file(
    flags: Flags, path: str, call: Call, engine: Engine, resolver: Resolver
) -> Flags:
    """Replace --config by the flags in its file, which the command's own flags override.

    The file is either written by the script, or lies beside it. Otherwise the flag stays.
    """
    origin = flags.origins[CONFIG_FLAG]
    folder = Path(call.origin.file).parent
    beside_script = next(filter(os.path.isfile, (folder / path, folder / Path(path).name)), None)
    if path in call.written_files:
        config = read_text(call.written_files[path], origin.file, numbered=False)
    elif beside_script:
        config = read_source(beside_script)
    else:
        why = (
            "The topology keeps the --config flag, but the file may set the parallel layout. "
            "Put the file beside the script, and import again."
        )
        what = f"what {resolver.unknowns.with_placeholders(path)} sets"
        resolver.report.left_out(what, why, origin)
        return flags
    in_file = parse_flags(_config_words(config), engine)
    words = in_file.words | flags.words
    del words[CONFIG_FLAG]
    return Flags(words, in_file.origins | flags.origins, flags.loose + in_file.loose)


def _without_addresses(flags: Flags) -> Flags:
    """Remove the addresses from vLLM's JSON flags for KV events and for the known connectors.

    orch gives each worker its own. For a connector that orch does not know, the addresses stay.
    """
    words = dict(flags.words)
    for name in words.keys() & {KV_TRANSFER_CONFIG.name, "kv-events-config"}:
        config = as_map_or_scalar(flags.first_word(name) or "")
        if (
            not isinstance(config, dict)
            or str(config.get("kv_connector", NIXL)) not in ROUTER_NAMES
        ):
            continue
        for section in (config, config.get(EXTRA_CONFIG)):
            if isinstance(section, dict):
                for key in _ADDRESS_FIELDS.intersection(section):
                    del section[key]
        words[name] = [json.dumps(config, ensure_ascii=False)]
    return replace(flags, words=words)


def _report_wrappers(call: Call, report: Report) -> None:
    """Report what an import drops of the commands that wrap a server, such as `docker run`."""
    words = call.wrappers.words
    if any(word.startswith("--env-file") for word in words):
        report.left_out(
            "what --env-file sets",
            "Add that file's variables under env in the topology.",
            call.origin,
        )
    for word in filter(_TUNING_WRAPPER.fullmatch, words):
        report.left_out(
            word, "To keep this command, add it under wrapper in the topology.", call.origin
        )
    if call.wrappers.image:
        why = (
            "Put the mounts in cluster.yaml. "
            "If the model is in a mounted folder, set model_dir there too."
        )
        report.not_needed("the container's own options", why)
