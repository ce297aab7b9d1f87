"""Turns the command of one server into the settings of a group."""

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
from orchestrator.importers.commands.arguments import Arguments, arguments_of
from orchestrator.importers.commands.carrying import GPU_CHOICES, Carrier
from orchestrator.importers.commands.config_files import flag_words
from orchestrator.importers.commands.programs import Call
from orchestrator.importers.engine_flags import PLACED_FLAGS, EngineFlags, version_in
from orchestrator.importers.shell.variables import is_known
from orchestrator.importers.source import read_source
from orchestrator.importers.values import Document, present, word_value
from orchestrator.spec.schema.settings import CONFIG_FLAG
from orchestrator.spec.schema.values import UNKNOWN_VERSION, Role, parse_count
from orchestrator.spec.yaml.reader import read_text

_RANKS = ("node-rank", "data-parallel-start-rank", "data-parallel-rank")
_OF_A_PLACE = (*PLACED_FLAGS, "base-gpu-id", "data-parallel-rank")
_OF_A_ROLE = ("disaggregation-mode", "is-prefill-worker", "is-decode-worker")
_SIZES = re.compile(r"(tp|dp|pp|ep|attn-dp|(tensor|data|pipeline)-parallel)-size")
_ADDRESSES = {
    "engine_id", "kv_ip", "kv_port", "kv_rank", "proxy_ip", "proxy_port", "proxy_ping_port",
    "http_port", "handshake_port", "notify_port", "endpoint",
}  # fmt: skip
_KV_ROLES: Mapping[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}


@dataclass(frozen=True, eq=False)
class Server:
    call: Call
    engine: Engine
    arguments: Arguments
    model: str | None  # as the script has it
    shown_model: str

    @classmethod
    def of(cls, call: Call, carrier: Carrier) -> "Server":
        name = call.program.name
        # Only SGLang 1.0 and later have this flag, and there it decides the layout.
        implied = "1.0" if any("--attn-dp-size" in word for word in call.words) else UNKNOWN_VERSION
        engine = engine_for(name, version_in(call.wrappers.image or "", name) or implied)
        arguments = arguments_of(call, engine.flag_name, engine.catalog)
        if path := arguments.text(CONFIG_FLAG):
            arguments = _with_config(arguments, path, call, engine, carrier)
        model = arguments.text("model", "model-path")
        if arguments.loose and model in (None, arguments.loose[0][0]):
            model = arguments.loose.pop(0)[0]
        return cls(call, engine, arguments, model, carrier.unknowns.shown(model or ""))

    @property
    def is_follower(self) -> bool:
        """Whether it is a later node or rank of a worker that another command leads."""
        ranks = (parse_count(self.arguments.text(name)) for name in _RANKS)
        return any(ranks) or "headless" in self.arguments.flags

    @property
    def gpu_choice(self) -> str | None:
        wrappers = self.call.wrappers
        env = {**wrappers.env, **wrappers.inline}
        chosen = [env[name] for name in GPU_CHOICES if name in env]
        chosen += [word for word in wrappers.words if re.match(r'(--gpus=)?"?device=', word)]
        return next(iter(chosen), self.arguments.text("base-gpu-id"))

    @property
    def place(self) -> tuple[object, ...]:
        """Commands of one role are different workers if this differs, or is not known."""
        parts = (*map(self.arguments.text, _OF_A_PLACE), self.gpu_choice, *self.call.wrappers.words)
        own = (self.arguments.text("port"), self.gpu_choice, self.call.wrappers.host)
        return parts if is_known(*filter(None, own)) else (id(self),)

    @property
    def host(self) -> str | None:
        """It is None where nothing says that it is another than the script's own."""
        named = self.arguments.text("host") or "localhost"
        is_here = re.fullmatch(r"localhost|0\.0\.0\.0|::|127\..*", named) or not is_known(named)
        return self.call.wrappers.host or (None if is_here else named)

    @property
    def spans_nodes(self) -> bool:
        return any(name in self.arguments.flags for name in ("nnodes", *_RANKS))

    @property
    def transfer(self) -> str:
        """The words of vLLM's flags for its KV connector."""
        flags = self.arguments.flags
        return " ".join(
            f"{name} {words}" for name, words in flags.items() if KV_TRANSFER_CONFIG.name in name
        )

    @property
    def transfers(self) -> bool:
        """Other connectors only offload, or share a cache."""
        return bool(re.search("Nixl|MoRIIO|MooncakeConnector", self.transfer))

    @property
    def stated_role(self) -> Role | None:
        flags = self.arguments.flags
        for role in ("prefill", "decode"):
            if flags.get("disaggregation-mode") == [role] or f"is-{role}-worker" in flags:
                return role
        part = re.search(r"kv[_-]role\W+(\w+)", self.transfer)
        return _KV_ROLES.get(part[1]) if part else None

    def group(self, carrier: Carrier) -> Document:
        """`workers` is what this one command makes."""
        arguments = self.arguments
        placed = (*_OF_A_PLACE, *_OF_A_ROLE, *["request-plane"] * self.call.program.is_dynamo)
        flags = carrier.flags(_without_addresses(arguments), placed)
        if "data-parallel-rank" in arguments.flags:
            flags[EXTERNAL_BALANCING.name] = True
        sizes = {k: v for k, v in flags.items() if _SIZES.fullmatch(k)}
        open_sizes = [k for k in sizes if not is_known(*arguments.flags[k])]
        flags = {k: v for k, v in flags.items() if not (open_sizes and k in sizes)}
        taken = EngineFlags(flags, lambda name: arguments.origins.get(name, self.call.origin))
        if self.call.program.name == "sglang":
            parallel, copies = taken.sglang_parallel(self.engine.version)
            mtp = taken.sglang_mtp()
        else:
            parallel, copies, mtp = taken.vllm_parallel(), 1, taken.vllm_mtp()
        if copies > 1:
            message = f"dp-size {copies} makes whole copies of the model in one server"
            carrier.made.mended(message, "Each becomes a worker.", taken.origin_of("dp-size"))
        written = parallel.written
        if open_sizes:  # No layout is guessed, so the file cannot be run until this is filled in.
            written = ", ".join(f"{name} {value}" for name, value in sizes.items())
        carrier.wrappers(self.call)
        env = carrier.env(self.call)
        return {"workers": copies, "parallel": written, "mtp": mtp} | present(env=env, flags=flags)


def _without_addresses(arguments: Arguments) -> Arguments:
    """orch gives each worker its own ports for KV events, and for the connectors that it knows."""
    flags = dict(arguments.flags)
    for name in flags.keys() & {KV_TRANSFER_CONFIG.name, "kv-events-config"}:
        config = word_value(arguments.text(name) or "")
        if isinstance(config, dict) and str(config.get("kv_connector", NIXL)) in ROUTER_NAMES:
            for own in (
                each for each in (config, config.get(EXTRA_CONFIG)) if isinstance(each, dict)
            ):
                for key in _ADDRESSES.intersection(own):
                    del own[key]
            flags[name] = [json.dumps(config, ensure_ascii=False)]
    return replace(arguments, flags=flags)


def _with_config(
    arguments: Arguments,
    path: str,
    call: Call,
    engine: Engine,
    carrier: Carrier,
) -> Arguments:
    """The file's flags come first, so that those of the command win."""
    folder, origin = Path(call.origin.file).parent, arguments.origins[CONFIG_FLAG]
    here = next(filter(os.path.isfile, (folder / path, folder / Path(path).name)), None)
    if path in call.files:
        node = read_text(call.files[path], origin.file, numbered=False)
    elif here:
        node = read_source(here)
    else:
        why = "It stays a flag. Put that file beside the script, as it may hold the layout."
        carrier.made.left_out(f"what {carrier.unknowns.shown(path)} sets", why, origin)
        return arguments
    words, origins = flag_words(node)
    own = arguments_of(replace(call, words=words, origins=origins), engine.flag_name)
    flags = {k: v for k, v in (own.flags | arguments.flags).items() if k != CONFIG_FLAG}
    return replace(arguments, flags=flags, origins=own.origins | arguments.origins)
