"""A simulated `sglang.launch_server`.

The router sends each request to a prefill and a decode worker at once, with a number that it calls
the bootstrap room. The two workers meet in that room, on prefill's bootstrap port.
"""

import argparse
import asyncio
import signal
from collections.abc import Mapping, Sequence

import aiohttp
from aiohttp import web

from orchestrator.node.simulator.faults import Behaviour, log
from orchestrator.node.simulator.model import CACHE_TOKENS, Model, Settings
from orchestrator.node.simulator.openai import Completion, Reply
from orchestrator.node.simulator.process import (
    Flags,
    Rendezvous,
    die,
    listen,
    load_weights,
    parse_flags,
    run_engine,
    warm_up,
)

_FLAGS: Flags = {
    "model-path": None, "served-model-name": None, "host": "127.0.0.1", "log-level": "info",
    "disaggregation-mode": "null", "dist-init-addr": ":0", "kv-cache-dtype": "auto",
    "ep-dispatch-algorithm": None, "moe-a2a-backend": "none", "load-balance-method": "auto",
    "api-key": None, "port": 30000, "disaggregation-bootstrap-port": 8998, "tp-size": 1,
    "dp-size": 1, "nnodes": 1, "node-rank": 0, "context-length": 0, "max-running-requests": 4096,
    "stream-interval": 1, "page-size": 1, "speculative-num-steps": 0,
    "max-total-tokens": CACHE_TOKENS,
}  # fmt: skip
_OUT_OF_MEMORY = "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."

# These lead from SGLang's metrics to the simulator's own. Some depend on --disaggregation-mode.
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


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    flags = parse_flags(argv, _FLAGS)
    behaviour = Behaviour.from_env(env)

    async def serve() -> None:
        log.info("server_args=%s", flags)  # SGLang also logs this line, API key and all.
        log.info("Load weight begin.")
        await load_weights(behaviour, _OUT_OF_MEMORY)
        log.info("Load weight end.")
        log.info("Capture cuda graph begin.")
        await behaviour.keep_busy(0.2)
        log.info("max_total_num_tokens=%d", flags.max_total_tokens)
        server = _Server(flags, behaviour, env, has_metrics="--enable-metrics" in argv)
        if server.rooms and flags.node_rank == 0:
            # SGLang carries on if its bootstrap port is taken.
            port = flags.disaggregation_bootstrap_port
            await listen(server.rooms.application(), flags.host, port, exit_on_error=False)
        await listen(server.application(), flags.host, flags.port)
        await warm_up(behaviour)
        server.model.is_healthy = True
        if "ignore-sigterm" not in behaviour.faults:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, server.drain)
        log.info("The server is fired up and ready to roll!")

    run_engine(serve, behaviour, rendezvous_of(argv), flags.log_level)


def rendezvous_of(argv: Sequence[str]) -> Rendezvous:
    """Return where the nodes of this SGLang worker meet, from its command line."""
    flags = parse_flags(argv, _FLAGS)
    host, _, port = flags.dist_init_addr.rpartition(":")
    return Rendezvous(flags.nnodes, flags.node_rank == 0, host, int(port))


class _TransferError(Exception):
    """A KV transfer failed. The text says why."""


class _BootstrapRooms:
    """Prefill's bootstrap server, in whose rooms prefill and decode wait for each other."""

    def __init__(self, kv_layout: dict[str, str], timeout: float) -> None:
        self._kv_layout = kv_layout
        self._timeout = timeout
        self._rooms: dict[int, asyncio.Barrier] = {}

    def application(self) -> web.Application:
        async def health(request: web.Request) -> web.Response:
            return web.Response(text="OK")

        async def join(request: web.Request) -> web.Response:
            try:
                await self.meet(int(request.match_info["room"]))
            except _TransferError as error:
                raise web.HTTPGatewayTimeout(text=str(error)) from None
            return web.json_response(self._kv_layout)

        application = web.Application()
        application.add_routes([web.get("/health", health), web.get("/room/{room}", join)])
        return application

    async def meet(self, room: int) -> None:
        """Wait until both prefill and decode are in this room, or raise after the timeout."""
        try:
            async with asyncio.timeout(self._timeout):
                await self._rooms.setdefault(room, asyncio.Barrier(2)).wait()
        except TimeoutError:
            raise _TransferError(f"nobody else came to bootstrap room {room}") from None
        finally:
            self._rooms.pop(room, None)


class _Server:
    """The HTTP server of one node of a simulated SGLang worker."""

    def __init__(
        self,
        flags: argparse.Namespace,
        behaviour: Behaviour,
        env: Mapping[str, str],
        *,
        has_metrics: bool,
    ) -> None:
        self._flags = flags
        self._faults = behaviour.faults
        self._has_metrics = has_metrics
        self._mode = flags.disaggregation_mode
        self._name = flags.served_model_name or flags.model_path
        settings = Settings(
            name=self._name,
            api_key=flags.api_key,
            context_length=flags.context_length,
            max_running=flags.max_running_requests,
            speculative_tokens=flags.speculative_num_steps,
            # Fake routing acts only on the all-to-all path.
            is_garbled=flags.ep_dispatch_algorithm == "fake" and flags.moe_a2a_backend != "none",
            stream_interval=flags.stream_interval,
            dp_ranks=flags.dp_size,
            cache_tokens=flags.max_total_tokens,
        )
        self.model = Model(settings, behaviour)
        # A KV transfer fails unless prefill and decode agree on these.
        self._kv_layout = {
            "Page size": str(flags.page_size),
            "KV cache dtype": flags.kv_cache_dtype,
        }
        timeout = float(env.get("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", 300))
        self.rooms = _BootstrapRooms(self._kv_layout, timeout) if self._mode == "prefill" else None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(timeout)
        )
        self._health_generates = env.get("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION") != "0"

    def application(self) -> web.Application:
        routes = [web.get(path, self._health) for path in ("/health", "/health_generate")]
        if self._flags.node_rank > 0:  # A worker's later nodes answer only health checks.
            application = web.Application()
            application.add_routes(routes)
            return application
        for path in ("/model_info", "/get_model_info", "/server_info", "/get_server_info"):
            routes.append(web.get(path, self._info))
        routes.append(web.route("*", "/flush_cache", self._flush_cache))
        if self._has_metrics:
            routes.append(web.get("/metrics", self._metrics))
        return self.model.application(self._complete, routes)

    def drain(self) -> None:
        """Handle SIGTERM as SGLang does: finish the open requests, and then exit."""
        log.warning("SIGTERM received, with %d requests to finish.", self.model.in_flight)
        self._exit_once_idle()

    def _exit_once_idle(self) -> None:
        if self.model.in_flight:
            asyncio.get_running_loop().call_later(0.1, self._exit_once_idle)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    async def _health(self, request: web.Request) -> web.Response:
        if self._flags.node_rank > 0:
            return web.Response()
        if not self.model.is_healthy:
            return web.Response(status=503)
        if self._health_generates:
            await asyncio.sleep(1)  # SGLang looks for its probe's token once a second.
        return web.Response()

    async def _info(self, request: web.Request) -> web.Response:
        info = vars(self._flags) | {
            "served_model_name": self._name,
            "is_generation": True,
            "version": "simulated",
            "model_path": None,  # Given a path, the router would try to download its tokenizer.
        }
        if "other-layout" in self._faults:
            info["tp_size"] = self._flags.tp_size // 2
        if "small-cache" in self._faults:
            info["internal_states"] = [{"effective_max_running_requests_per_dp": 1}]
        return web.json_response(info)

    async def _metrics(self, request: web.Request) -> web.Response:
        queue = _QUEUES[self._mode]
        metrics = _METRICS | {"sglang:num_queue_reqs": queue}
        if self._mode == "decode":
            metrics |= _DECODE_METRICS
        timers = {
            "sglang:e2e_request_latency_seconds": "request",
            "sglang:queue_time_seconds": queue,
            **_TIMERS[self._mode],
        }
        return web.Response(text=self.model.metrics.prometheus_page(metrics, timers, "dp_rank"))

    async def _flush_cache(self, request: web.Request) -> web.Response:
        if self.model.in_flight:
            return web.Response(status=400, text="Flush cache failed.\n")
        return web.Response(text="Cache flushed.\n")

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        model = self.model
        completion = await model.parse_request(request)
        reply = Reply(request, completion)
        if self._mode != "null" and completion.body.get("bootstrap_room") is None:
            if self.rooms and self._picks_dp_rank_by_room():
                die("AssertionError: req.bootstrap_room should not be None")
            message = "Disaggregated request received without bootstrap room id"
            return await reply.send_error(message, 400)
        try:
            async with model.track_request() as rank:
                if self.rooms:
                    await self._prefill_and_send(completion, self.rooms, rank)
                    return await reply.send_tokens([" first"])  # The router throws this away.
                async with model.reserve_kv_cache(completion, rank):
                    if self._mode == "decode":
                        await self._receive_kv_cache(completion, rank)
                    else:
                        await model.prefill(completion, rank)
                    return await model.decode(completion, reply, rank)
        except _TransferError as error:
            message = f"{self._mode.title()} transfer failed: {error}"
            log.error("%s", message)
            return await reply.send_error(message, 500)

    def _picks_dp_rank_by_room(self) -> bool:
        by_room = self._flags.load_balance_method in ("auto", "follow_bootstrap_room")
        return by_room and self._flags.dp_size > 1

    async def _prefill_and_send(
        self, completion: Completion, rooms: _BootstrapRooms, rank: int
    ) -> None:
        await self.model.prefill(completion, rank)
        with self.model.metrics.stage("send", rank):
            await self.model.transfer()
        await rooms.meet(completion.body["bootstrap_room"])
        self._fail_if_asked()

    async def _receive_kv_cache(self, completion: Completion, rank: int) -> None:
        """Meet the prefill worker in the request's bootstrap room, and compare their KV layouts."""
        body = completion.body
        # Like SGLang, decode tries its own bootstrap port if the router names none.
        port = body.get("bootstrap_port") or self._flags.disaggregation_bootstrap_port
        url = f"http://{body.get('bootstrap_host')}:{port}"
        try:
            with self.model.metrics.stage("kv_wait", rank):
                async with self._session.get(f"{url}/room/{body['bootstrap_room']}") as response:
                    response.raise_for_status()
                    prefill_layout = await response.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _TransferError(f"no answer from the bootstrap server at {url}: {error}") from None
        for name, value in self._kv_layout.items():
            if prefill_layout[name] != value:
                raise _TransferError(
                    f"{name} mismatch: prefill has {prefill_layout[name]}, decode has {value}"
                )
        self._fail_if_asked()

    def _fail_if_asked(self) -> None:
        if "transfer-fails" in self._faults:
            raise _TransferError("transport retry counter exceeded")
