"""A simulated `sglang.launch_server`."""

import argparse
import asyncio
import signal
from collections.abc import Mapping, Sequence

import aiohttp
from aiohttp import web

from orchestrator.node.simulator.bootstrap import Rooms, TransferError, claim_room
from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.model import CACHE_TOKENS, Model, Settings
from orchestrator.node.simulator.openai import Completion, Reply
from orchestrator.node.simulator.process import (
    Ranks,
    die,
    listen,
    load_weights,
    log,
    parse,
    run,
    warm_up,
)

_FLAGS: dict[str, str | int | None] = {
    "model-path": None, "served-model-name": None, "host": "127.0.0.1", "log-level": "info",
    "disaggregation-mode": "null", "dist-init-addr": ":0", "kv-cache-dtype": "auto",
    "ep-dispatch-algorithm": None, "moe-a2a-backend": "none", "load-balance-method": "auto",
    "api-key": None, "port": 30000, "disaggregation-bootstrap-port": 8998, "tp-size": 1,
    "dp-size": 1, "nnodes": 1, "node-rank": 0, "context-length": 0, "max-running-requests": 4096,
    "stream-interval": 1, "page-size": 1, "speculative-num-steps": 0,
    "max-total-tokens": CACHE_TOKENS,
}  # fmt: skip
_STAGE = 'sglang:per_stage_req_latency_seconds stage="{}"'.format
_METRICS = {
    "sglang:num_running_reqs": "running",
    "sglang:token_usage": "kv_usage",
    "sglang:spec_accept_length": "accept_length",
    'sglang:realtime_tokens_total mode="prefill_compute"': "prompt_tokens",
    'sglang:realtime_tokens_total mode="decode"': "output_tokens",
}
_DECODE_METRICS = {
    "sglang:num_decode_prealloc_queue_reqs": "admission",
    "sglang:num_decode_transfer_queue_reqs": "kv_wait",
}
_TIMERS = {
    "prefill": {_STAGE("prefill_forward"): "forward", _STAGE("prefill_transfer_kv_cache"): "send"},
    "decode": {_STAGE("decode_bootstrap"): "admission", _STAGE("decode_transferred"): "kv_wait"},
    "null": {_STAGE("prefill_forward"): "forward"},
}
_QUEUES = {"prefill": "prefill_queue", "decode": "decode_queue", "null": "queue"}
_OUT_OF_MEMORY = "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    arguments, behaviour = parse(argv, _FLAGS), Behaviour.from_env(env)

    async def serve() -> None:
        log.info("server_args=%s", arguments)  # as SGLang does, with the key
        log.info("Load weight begin.")
        await load_weights(behaviour, _OUT_OF_MEMORY)
        log.info("Load weight end.")
        log.info("Capture cuda graph begin.")
        await behaviour.spend(0.2)
        log.info("max_total_num_tokens=%d", arguments.max_total_tokens)
        server = Server(arguments, behaviour, env, has_metrics="--enable-metrics" in argv)
        if server.rooms and arguments.node_rank == 0:  # SGLang carries on if this port is taken
            port = arguments.disaggregation_bootstrap_port
            await listen(server.rooms.application(), arguments.host, port, or_exit=False)
        await listen(server.application(), arguments.host, arguments.port)
        await warm_up(behaviour)
        server.model.is_healthy = True
        if "ignore-sigterm" not in behaviour.faults:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, server.drain)
        log.info("The server is fired up and ready to roll!")

    run(serve, behaviour, ranks_of(argv), arguments.log_level)


def ranks_of(argv: Sequence[str]) -> Ranks:
    arguments = parse(argv, _FLAGS)
    host, _, port = arguments.dist_init_addr.rpartition(":")
    return Ranks(arguments.nnodes, arguments.node_rank == 0, host, int(port))


class Server:
    def __init__(
        self,
        arguments: argparse.Namespace,
        behaviour: Behaviour,
        env: Mapping[str, str],
        *,
        has_metrics: bool,
    ) -> None:
        self._arguments, self._faults, self._has_metrics = arguments, behaviour.faults, has_metrics
        self._mode = arguments.disaggregation_mode
        self._name = arguments.served_model_name or arguments.model_path
        settings = Settings(
            self._name,
            arguments.api_key,
            arguments.context_length,
            arguments.max_running_requests,
            arguments.speculative_num_steps,
            # Fake routing acts only on the all-to-all path.
            arguments.ep_dispatch_algorithm == "fake" and arguments.moe_a2a_backend != "none",
            arguments.stream_interval,
            ranks=arguments.dp_size,
            cache_tokens=arguments.max_total_tokens,
        )
        self.model = Model(settings, behaviour)
        self._layout = {
            "Page size": str(arguments.page_size),
            "KV cache dtype": arguments.kv_cache_dtype,
        }
        timeout = float(env.get("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", 300))
        self.rooms = Rooms(self._layout, timeout) if self._mode == "prefill" else None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(timeout)
        )
        self._health_generates = env.get("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION") != "0"

    def application(self) -> web.Application:
        routes = [web.get(path, self._health) for path in ("/health", "/health_generate")]
        if self._arguments.node_rank > 0:
            (application := web.Application()).add_routes(routes)
            return application
        info = ("/model_info", "/get_model_info", "/server_info", "/get_server_info")
        routes += [web.get(path, self._info) for path in info]
        routes += [web.route("*", "/flush_cache", self._flush_cache)]
        routes += [web.get("/metrics", self._metrics)] * self._has_metrics
        return self.model.application(self._complete, routes)

    def drain(self) -> None:
        """Like SGLang, finish the open requests before obeying SIGTERM."""
        log.warning("SIGTERM received, with %d requests to finish.", self.model.in_flight)
        self._exit_once_idle()

    def _exit_once_idle(self) -> None:
        if self.model.in_flight:
            asyncio.get_running_loop().call_later(0.1, self._exit_once_idle)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    async def _health(self, request: web.Request) -> web.Response:
        if self._arguments.node_rank > 0:
            return web.Response()
        if not self.model.is_healthy:
            return web.Response(status=503)
        if self._health_generates:
            await asyncio.sleep(1)  # SGLang looks for its probe's token once a second
        return web.Response()

    async def _info(self, request: web.Request) -> web.Response:
        extra = {"served_model_name": self._name, "is_generation": True, "version": "simulated"}
        if "other-layout" in self._faults:
            extra["tp_size"] = self._arguments.tp_size // 2
        if "small-cache" in self._faults:
            extra["internal_states"] = [{"effective_max_running_requests_per_dp": 1}]
        # Given a model_path, the router would try to download its tokenizer.
        return web.json_response(vars(self._arguments) | extra | {"model_path": None})

    async def _metrics(self, request: web.Request) -> web.Response:
        queue = _QUEUES[self._mode]
        metrics = _METRICS | {"sglang:num_queue_reqs": queue}
        metrics |= _DECODE_METRICS if self._mode == "decode" else {}
        timers = {
            "sglang:e2e_request_latency_seconds": "request",
            "sglang:queue_time_seconds": queue,
        }
        return web.Response(
            text=self.model.ledger.page(metrics, timers | _TIMERS[self._mode], "dp_rank")
        )

    async def _flush_cache(self, request: web.Request) -> web.Response:
        if self.model.in_flight:
            return web.Response(status=400, text="Flush cache failed.\n")
        return web.Response(text="Cache flushed.\n")

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        reply = Reply(request, completion := await self.model.read(request))
        if self._mode != "null" and completion.body.get("bootstrap_room") is None:
            if self.rooms and self._follows_rooms():
                die("AssertionError: req.bootstrap_room should not be None")
            return await reply.error(
                "Disaggregated request received without bootstrap room id", 400
            )
        try:
            async with self.model.working() as rank:
                if self.rooms:
                    await self._prefill(completion, self.rooms, rank)
                    return await reply.tokens([" first"], 0, 1)  # the router throws this away
                async with self.model.in_cache(completion, rank):
                    if self._mode == "decode":
                        await self._receive(completion, rank)
                    else:
                        await self.model.prefill(completion, rank)
                    return await self.model.decode(completion, reply, rank)
        except TransferError as error:
            message = f"{self._mode.title()} transfer failed: {error}"
            log.error("%s", message)
            return await reply.error(message, 500)

    def _follows_rooms(self) -> bool:
        by_room = self._arguments.load_balance_method in ("auto", "follow_bootstrap_room")
        return by_room and self._arguments.dp_size > 1

    async def _prefill(self, completion: Completion, rooms: Rooms, rank: int) -> None:
        await self.model.prefill(completion, rank)
        with self.model.ledger.stage("send", rank):
            await self.model.transfer()
        await rooms.meet(completion.body["bootstrap_room"])
        self._fail_if_asked()

    async def _receive(self, completion: Completion, rank: int) -> None:
        with self.model.ledger.stage("kv_wait", rank):
            port = self._arguments.disaggregation_bootstrap_port
            await claim_room(self._session, completion.body, port, self._layout)
        self._fail_if_asked()

    def _fail_if_asked(self) -> None:
        if "transfer-fails" in self._faults:
            raise TransferError("transport retry counter exceeded")
