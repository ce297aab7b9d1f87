"""A simulated SGLang worker's HTTP endpoints."""

import argparse
import asyncio
import logging
import os
import signal
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator.simulator.bootstrap import Rooms, TransferError, claim_room
from orchestrator.simulator.faults import Behaviour
from orchestrator.simulator.openai import Completion, Reply, bad_request
from orchestrator.simulator.text import answer

# Invented, and short so that a rehearsal is quick.
PREFILL_SECONDS = 0.02
PREFILL_SECONDS_PER_TOKEN = 5e-6
STEP_SECONDS = 1e-3
STEP_SECONDS_PER_REQUEST = 2e-6

log = logging.getLogger("simulator")


class Server:
    def __init__(
        self, arguments: argparse.Namespace, behaviour: Behaviour, env: Mapping[str, str]
    ) -> None:
        self.is_warm = False
        self._arguments, self._behaviour, self._faults = arguments, behaviour, behaviour.faults
        self._mode = arguments.disaggregation_mode
        self._model = arguments.served_model_name or arguments.model_path
        self._layout = {
            "Page size": str(arguments.page_size),
            "KV cache dtype": arguments.kv_cache_dtype,
        }
        timeout = float(env.get("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", 300))
        self.rooms = Rooms(self._layout, timeout) if self._mode == "prefill" else None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(timeout)
        )
        self._slots = asyncio.Semaphore(arguments.max_running_requests)
        self._in_flight = 0
        self._health_generates = env.get("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION") != "0"

    def application(self) -> web.Application:
        application = web.Application(client_max_size=1 << 28, middlewares=[self._authorise])
        routes = [web.get(path, self._health) for path in ("/health", "/health_generate")]
        if self._arguments.node_rank == 0:
            info = ("/model_info", "/get_model_info", "/server_info", "/get_server_info")
            routes += [web.get(path, self._info) for path in info]
            routes += [
                web.get("/v1/models", self._models),
                web.route("*", "/flush_cache", self._flush_cache),
                web.post("/v1/completions", self._complete),
                web.post("/v1/chat/completions", self._complete),
            ]
        application.add_routes(routes)
        return application

    @web.middleware
    async def _authorise(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key, given = self._arguments.api_key, request.headers.get("Authorization")
        if key and given != f"Bearer {key}" and not request.path.startswith("/health"):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def _health(self, request: web.Request) -> web.Response:
        if self._arguments.node_rank > 0:
            return web.Response()
        if not self.is_warm:
            return web.Response(status=503)
        if self._health_generates:
            await asyncio.sleep(1)  # SGLang looks for its probe's token once a second
        return web.Response()

    async def _info(self, request: web.Request) -> web.Response:
        extra = {"served_model_name": self._model, "is_generation": True, "version": "simulated"}
        if "other-layout" in self._faults:
            extra["tp_size"] = self._arguments.tp_size // 2
        if "small-cache" in self._faults:
            extra["internal_states"] = [{"effective_max_running_requests_per_dp": 1}]
        # Given a model_path, the router would try to download its tokenizer.
        return web.json_response(vars(self._arguments) | extra | {"model_path": None})

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._model, "object": "model", "owned_by": "simulated"}
        return web.json_response({"object": "list", "data": [model]})

    async def _flush_cache(self, request: web.Request) -> web.Response:
        if self._in_flight:
            return web.Response(status=400, text="Flush cache failed.\n")
        return web.Response(text="Cache flushed.\n")

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        completion = Completion.parse(await request.read(), is_chat="chat" in request.path)
        total, context = (
            completion.prompt_tokens + completion.max_tokens,
            self._arguments.context_length,
        )
        if context and total >= context:
            raise bad_request(f"{total} tokens exceed the maximum context length of {context}")
        reply = Reply(request, completion)
        if self._mode != "null" and completion.body.get("bootstrap_room") is None:
            if self.rooms and self._follows_rooms():
                die("AssertionError: req.bootstrap_room should not be None")
            return await reply.error(
                "Disaggregated request received without bootstrap room id", 400
            )
        self._in_flight += 1
        try:
            if "crash-under-load" in self._faults and self._in_flight >= 8:
                die("Scheduler hit an exception: Memory access fault by GPU node-2")
            if "unhealthy-under-load" in self._faults and self._in_flight >= 8:
                self.is_warm = False
            if self._in_flight >= 8:
                await self._behaviour.spend(0, "sweep")
            await self._prefill(completion)
            return await self._decode(completion, reply)
        except TransferError as error:
            message = f"{self._mode.title()} transfer failed: {error}"
            log.error("%s", message)
            return await reply.error(message, 500)
        finally:
            self._in_flight -= 1

    def _follows_rooms(self) -> bool:
        by_room = self._arguments.load_balance_method in ("auto", "follow_bootstrap_room")
        return by_room and self._arguments.dp_size > 1

    async def _prefill(self, completion: Completion) -> None:
        if self._mode == "decode":
            port = self._arguments.disaggregation_bootstrap_port
            await claim_room(self._session, completion.body, port, self._layout)
        else:
            await asyncio.sleep(
                PREFILL_SECONDS + PREFILL_SECONDS_PER_TOKEN * completion.prompt_tokens
            )
        if self.rooms:
            await self.rooms.meet(completion.body["bootstrap_room"])
        if "transfer-fails" in self._faults:
            raise TransferError("transport retry counter exceeded")

    async def _decode(self, completion: Completion, reply: Reply) -> web.StreamResponse:
        if self.rooms:
            return await reply.tokens([" first"], 0, 1)  # the router throws this away
        arguments, faults = self._arguments, self._faults
        # Fake routing acts only on the all-to-all path.
        garbled = arguments.ep_dispatch_algorithm == "fake" and arguments.moe_a2a_backend != "none"
        async with self._slots:
            step = STEP_SECONDS + STEP_SECONDS_PER_REQUEST * self._in_flight
            step /= 1 + arguments.speculative_num_steps / 2
            step *= 15 if "slow" in faults else 1
            wrong = "wrong-under-load" in faults and self._in_flight > 8
            tokens = answer(completion, garbled=garbled or "garbage" in faults, wrong=wrong)
            tokens = [] if "zero-tokens" in faults and completion.body.get("stream") else tokens
            return await reply.tokens(tokens, step, arguments.stream_interval)


def die(message: str) -> None:
    """After a child fails, SGLang kills its own process tree."""
    log.error("%s", message)
    os.kill(os.getpid(), signal.SIGKILL)
