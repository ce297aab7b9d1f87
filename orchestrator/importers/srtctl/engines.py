"""What srtctl does with a role's settings under each engine."""

from orchestrator.adapters.engines.trtllm.settings import PLAIN_LAYOUT, draft_tokens, mtp_section
from orchestrator.adapters.engines.vllm.data_parallel import EXTERNAL_BALANCING, HYBRID_BALANCING
from orchestrator.importers.source import inexpressible
from orchestrator.importers.srtctl.values import flag_value, flags_of_words, typed
from orchestrator.importers.srtctl.workers import Workers
from orchestrator.importers.values import Document, present
from orchestrator.spec.schema.parallel import Parallel, Sizes
from orchestrator.spec.schema.topology import MAX_MTP
from orchestrator.spec.schema.values import parse_count

_BOOTSTRAP_PORT = 7200  # srtctl's first on each node
_CONNECTORS = {
    "nixl": {"kv_connector": "NixlConnector"},
    "lmcache": {"kv_connector": "LMCacheConnectorV1"},
    "kvbm": {
        "kv_connector": "DynamoConnector",
        "kv_connector_module_path": "kvbm.vllm_integration.connector",
    },
}
_MOCKER_DEFAULTS = {
    "engine-type": "vllm", "speedup-ratio": 100, "num-gpu-blocks-override": 16384,
    "max-num-seqs": 256, "max-num-batched-tokens": 8192,
}  # fmt: skip


class SglangWorkers(Workers):
    def take_parallel(self) -> Parallel:
        parallel, copies = self.flags.sglang_parallel(self.engine.version)
        if copies > 1:
            message = (
                f"{self.name}'s dp-size {copies} makes whole copies of the model in one worker"
            )
            self.launch.made.mended(message, "Each becomes a worker.", self.at("dp-size"))
        self.count *= copies
        return parallel

    def take_mtp(self) -> int:
        return self.flags.sglang_mtp()

    def engine_keys(self) -> Document:
        self.add_kv_events()
        if "grpc-mode" in self.settings:
            remedy = "orch calls its workers over HTTP. Import a copy without it."
            raise inexpressible("grpc-mode", remedy, self.at("grpc-mode"))
        name = "disaggregation-bootstrap-port"
        port = parse_count(self.role.args.get(self.spellings.get(name, name)))
        # Dynamo asks each worker for its port, whereas the router is told what srtctl chose.
        is_told = self.name == "prefill" and not self.launch.uses_dynamo
        if is_told and port not in (None, _BOOTSTRAP_PORT):
            self.launch.made.mended(
                f"prefill's bootstrap port is {port}, and its router is told {_BOOTSTRAP_PORT}",
                "orch gives both the same one.",
                self.at(name),
            )
        return super().engine_keys()


class VllmWorkers(Workers):
    def take_parallel(self) -> Parallel:
        flags, launch = self.settings, self.launch
        has_dp = "data-parallel-size" in flags
        parallel = self.flags.vllm_parallel()
        tp, dp, pp, _ = parallel.sizes
        if not (has_dp and launch.uses_dynamo):
            return parallel
        if launch.engine.dp_launch_mode == "per_gpu" and tp * pp == 1:
            flags[EXTERNAL_BALANCING.name] = True
        elif launch.engine.dp_launch_mode == "per_gpu":
            why = "A DP rank of several GPUs cannot be so divided, so each node gets one process."
            origin = launch.at("engine", "dp_launch_mode")
            launch.made.left_out("dp_launch_mode per_gpu", why, origin)
        elif dp == 1 and parallel.gpus <= launch.gpus_per_node:
            # With more DP ranks than one, orch adds it by itself.
            flags[HYBRID_BALANCING.name] = True
        return parallel

    def take_mtp(self) -> int:
        return self.flags.vllm_mtp()

    def engine_keys(self) -> Document:
        connector = str(self.settings.pop("connector", self.launch.engine.connector))
        if self.launch.uses_dynamo and connector not in ("null", "none", ""):
            known = _CONNECTORS.get(connector.lower())
            transfer = known | {"kv_role": "kv_both"} if known else flag_value(connector)
            self.settings.setdefault("kv-transfer-config", transfer)
        if self.launch.uses_dynamo:
            self.add_kv_events(enable_kv_cache_events=True)
        return super().engine_keys()


class TrtllmWorkers(Workers):
    def read_settings(self) -> Document:
        return dict(typed(self.role.args))

    def take_parallel(self) -> Parallel:
        names = ("tensor", "pipeline", "moe_expert")
        gpus, pp, ep = (self.flags.size(f"{name}_parallel_size") for name in names)
        if not self.settings.pop("enable_attention_dp", None):
            return Parallel.of(Sizes(gpus, 1, pp, ep))
        parallel = Parallel.of(Sizes(1, gpus, pp, ep))
        return parallel if gpus > 1 else Parallel("DTP", parallel.gpus, parallel.mixed)

    def take_mtp(self) -> int:
        tokens = draft_tokens(self.settings)
        if self.settings.get("speculative_config") == mtp_section(tokens) and tokens <= MAX_MTP:
            del self.settings["speculative_config"]
        return tokens if 0 < tokens <= MAX_MTP else 0

    def engine_keys(self) -> Document:
        launch, flags = self.launch, flags_of_words(self.role.extra_args)
        if flags is None:
            origin = launch.at("roles", self.name, "extra_args")
            raise inexpressible("extra_args that start with no --flag", "Name the flag.", origin)
        if launch.uses_dynamo and launch.engine.publish_events_and_metrics:
            flags["publish-events-and-metrics"] = True
        binds = launch.engine.numa_memory_bind
        binds = launch.gpu_type in ("gb200", "gb300") if binds is None else binds
        wrapper = ["numactl", "-m", "0,1"] if binds and self.name != "agg" else None
        unsaid = {key: None for key in PLAIN_LAYOUT if key not in self.role.args}
        return present(wrapper=wrapper, flags=flags, config=self.settings | unsaid)


class MockerWorkers(Workers):
    def read_settings(self) -> Document:
        flags: Document = dict(_MOCKER_DEFAULTS)
        for key, written in (self.launch.engine.model_extra or {}).items():
            name, value = key.replace("_", "-"), flag_value(written)
            if name.startswith("enable-"):  # These are on unless they are turned off.
                name, value = f"no-{name}", not value
            flags |= {name: value} if value else {}
        return flags | super().read_settings()

    def take_parallel(self) -> Parallel:
        dp = self.flags.size("data-parallel-size")
        return Parallel.of(Sizes(max(self.given // dp, 1), dp))

    def engine_keys(self) -> Document:
        has_own_host = self.count == 1 or 2 * self.given > self.launch.gpus_per_node
        if self.name == "prefill" and has_own_host:
            self.settings.setdefault("bootstrap-ports", _BOOTSTRAP_PORT)
        elif self.name == "prefill":
            why = "Workers that share a host would clash, so they hand requests over without one."
            self.launch.made.left_out("the mockers' bootstrap ports", why, self.launch.at("engine"))
        return super().engine_keys()


WORKERS: dict[str, type[Workers]] = {
    "sglang": SglangWorkers, "vllm": VllmWorkers, "trtllm": TrtllmWorkers, "mocker": MockerWorkers,
}  # fmt: skip
