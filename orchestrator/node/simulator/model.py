"""What every simulated engine does with a request: it queues, takes its time, and has faults."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.ledger import ACCEPTED_SHARE, Ledger
from orchestrator.node.simulator.openai import Completion, Reply, bad_request
from orchestrator.node.simulator.process import die
from orchestrator.node.simulator.profiler import Profiler
from orchestrator.node.simulator.text import answer

# Invented, and short so that a rehearsal is quick.
PREFILL_SECONDS = 0.02
PREFILL_SECONDS_PER_TOKEN = 5e-6
STEP_SECONDS = 1e-3
STEP_SECONDS_PER_REQUEST = 2e-6
BUSY_FROM = 8
SLOW_TRANSFER_SECONDS = 0.5
CACHE_TOKENS = 1 << 20


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None
    context: int
    max_running: int
    speculative_tokens: int
    is_garbled: bool  # by a benchmark-only setting
    stream_interval: int = 1
    checks_name: bool = False  # It refuses a request that asks for a model of another name.
    ranks: int = 1
    cache_tokens: int = CACHE_TOKENS  # of each rank
    traces_folder: str | None = None


class Model:
    def __init__(self, settings: Settings, behaviour: Behaviour) -> None:
        self.is_healthy = False
        self.in_flight = 0
        self._settings, self._behaviour, self._faults = settings, behaviour, behaviour.faults
        self._slots = asyncio.Semaphore(settings.max_running)
        self.ledger = Ledger(settings.ranks, behaviour.faults)
        self._admitting, self._prefilling = (
            [asyncio.Lock() for _ in range(settings.ranks)] for _ in range(2)
        )
        self._freed = [asyncio.Event() for _ in range(settings.ranks)]

    def application(self, complete: Handler, routes: Sequence[web.RouteDef]) -> web.Application:
        application = web.Application(client_max_size=1 << 28, middlewares=[self._authorise])
        completions = [web.post(f"/v1/{kind}completions", complete) for kind in ("", "chat/")]
        pages = [web.get("/v1/models", self._models), web.get("/simulated/sensors", self._sensors)]
        pages += Profiler(self._settings.traces_folder).routes()
        application.add_routes([*routes, *completions, *pages])
        return application

    async def read(self, request: web.Request) -> Completion:
        completion = Completion.parse(await request.read(), is_chat="chat" in request.path)
        name = self._settings.name
        if self._settings.checks_name and (asked := completion.body.get("model") or name) != name:
            raise bad_request(f"This server has the model {name}, and not {asked}")
        total, context = completion.prompt_tokens + completion.max_tokens, self._settings.context
        if 0 < context <= total:
            raise bad_request(f"{total} tokens exceed the maximum context length of {context}")
        return completion

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[int]:
        """Gives the DP rank that takes the request."""
        self.in_flight += 1
        try:
            with self.ledger.stage("request", rank := self.ledger.next_rank()):
                if self.in_flight >= BUSY_FROM:
                    if "crash-under-load" in self._faults:
                        die("Memory access fault by GPU node-2")
                    self.is_healthy &= "unhealthy-under-load" not in self._faults
                    await self._behaviour.spend(0, "sweep")
                yield rank
        finally:
            self.in_flight -= 1

    @contextlib.asynccontextmanager
    async def in_cache(self, completion: Completion, rank: int) -> AsyncIterator[None]:
        """Requests are admitted in turn, each once the whole of it has room."""
        ledger, freed = self.ledger, self._freed[rank]
        tokens = completion.prompt_tokens + completion.max_tokens
        share = min(tokens / self._settings.cache_tokens, 1)
        with ledger.stage("admission", rank):
            async with self._admitting[rank]:
                while ledger.figures["kv_usage", rank] + share > 1 + 1e-6:
                    freed.clear()
                    await freed.wait()
        ledger.add("kv_usage", rank, share)
        try:
            yield
        finally:
            ledger.add("kv_usage", rank, -share)
            freed.set()

    async def prefill(self, completion: Completion, rank: int) -> None:
        """A rank computes one prompt at a time. The fixed part of the time overlaps."""
        seconds = PREFILL_SECONDS_PER_TOKEN * completion.prompt_tokens
        with self.ledger.stage("prefill_queue", rank):
            await self._prefilling[rank].acquire()
        with self.ledger.stage("forward", rank):
            try:
                await asyncio.sleep(seconds * (100 if "slow-prefill" in self._faults else 1))
            finally:
                self._prefilling[rank].release()
            await asyncio.sleep(PREFILL_SECONDS)
        self.ledger.add("prompt_tokens", rank, completion.prompt_tokens)

    async def transfer(self) -> None:
        if "slow-transfer" in self._faults:
            await asyncio.sleep(SLOW_TRANSFER_SECONDS)

    async def decode(self, completion: Completion, reply: Reply, rank: int) -> web.StreamResponse:
        settings, faults, ledger = self._settings, self._faults, self.ledger
        async with contextlib.AsyncExitStack() as stack:
            with ledger.stage("decode_queue", rank):
                await stack.enter_async_context(self._slots)
            stack.enter_context(ledger.stage("running", rank))
            accepted = 1 + ACCEPTED_SHARE * settings.speculative_tokens
            step = (STEP_SECONDS + STEP_SECONDS_PER_REQUEST * ledger.total("running")) / accepted
            step *= 15 if "slow" in faults else 1
            wrong = "wrong-under-load" in faults and self.in_flight > BUSY_FROM
            tokens = answer(
                completion, garbled=settings.is_garbled or "garbage" in faults, wrong=wrong
            )
            tokens = [] if "zero-tokens" in faults and completion.body.get("stream") else tokens
            ledger.add("output_tokens", rank, len(tokens))
            if settings.speculative_tokens:
                ledger.add("drafts", rank, drafts := len(tokens) / accepted)
                ledger.add("accepted", rank, len(tokens) - drafts)
                ledger.figures["accept_length", rank] = accepted
            return await reply.tokens(tokens, step, settings.stream_interval)

    async def _sensors(self, request: web.Request) -> web.Response:
        return web.json_response(self.ledger.sensors())

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self._settings.name, "object": "model", "owned_by": "simulated"}
        context = {"max_model_len": self._settings.context or None}
        return web.json_response({"object": "list", "data": [model | context]})

    @web.middleware
    async def _authorise(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key, given = self._settings.api_key, request.headers.get("Authorization")
        is_open = request.path.startswith(("/health", "/metrics"))  # as in SGLang and vLLM
        if key and given != f"Bearer {key}" and not is_open:
            raise web.HTTPUnauthorized
        return await handler(request)
