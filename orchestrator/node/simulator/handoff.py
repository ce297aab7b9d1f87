"""The worker that the simulated vLLM, ATOM and TensorRT-LLM share.

With these engines, the router sends a request to prefill first. It then hands the
`kv_transfer_params` of prefill's answer to decode, which uses them to fetch the KV cache.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web

from orchestrator.node.simulator.faults import Behaviour, log
from orchestrator.node.simulator.model import Model, Settings
from orchestrator.node.simulator.openai import Reply
from orchestrator.node.simulator.process import listen


class HandoffWorker:
    """A worker that acts as prefill, as decode or as both, as `kv_transfer_params` asks it to."""

    def __init__(self, settings: Settings, behaviour: Behaviour, *, recomputes: bool) -> None:
        """Make a worker. With `recomputes`, it silently computes a prompt whose transfer fails."""
        self._model = Model(settings, behaviour)
        self._faults = behaviour.faults
        self._recomputes = recomputes
        self._side_channel_params: dict[str, Any] = {}
        self.metrics = self._model.metrics
        self.transferred_tokens = 0
        self.computed_tokens = 0

    async def serve(
        self,
        host: str,
        port: int,
        side_channel: tuple[str, int] | None,
        pages: Mapping[str, Callable[[], str]],
    ) -> None:
        """Start serving completions, and the text of each of `pages` at its path.

        `side_channel` is the host and port that decode workers connect to for a KV transfer.
        """

        async def page(request: web.Request) -> web.Response:
            return web.Response(text=pages[request.path]())

        if side_channel:
            await asyncio.start_server(
                lambda _, writer: writer.close(), *side_channel, backlog=4096
            )
            remote_host, remote_port = side_channel
            self._side_channel_params = {"remote_host": remote_host, "remote_port": remote_port}
        self._model.is_healthy = True
        routes = [web.get("/health", self._health), *(web.get(path, page) for path in pages)]
        await listen(self._model.application(self._complete, routes), host, port)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if self._model.is_healthy else 503)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        model = self._model
        completion = await model.parse_request(request)
        reply = Reply(request, completion)
        params = completion.body.get("kv_transfer_params") or {}
        async with model.track_request() as rank, model.reserve_kv_cache(completion, rank):
            if params.get("do_remote_prefill") and await self._fetch_kv_cache(params, rank):
                self.transferred_tokens += completion.prompt_tokens
            elif params.get("do_remote_prefill") and not self._recomputes:
                return await reply.send_error("the KV transfer failed", 500)
            else:
                self.computed_tokens += completion.prompt_tokens
                await model.prefill(completion, rank)
            if params.get("do_remote_decode"):
                for_decode = {"do_remote_prefill": True, "do_remote_decode": False}
                reply.add_fields(kv_transfer_params=for_decode | self._side_channel_params)
                return await reply.send_tokens([" first"])
            return await model.decode(completion, reply, rank)

    async def _fetch_kv_cache(self, params: Mapping[str, Any], rank: int) -> bool:
        """Connect to prefill's side channel as if to fetch a KV cache. Return whether it worked."""
        with contextlib.suppress(OSError), self.metrics.stage("transfer", rank):
            await self._model.transfer()
            # In MoRI-IO's write mode there is no remote host, because prefill pushes the cache.
            if params.get("remote_host"):
                peer = (params["remote_host"], params["remote_port"])
                _, writer = await asyncio.open_connection(*peer)
                writer.close()
            if "transfer-fails" not in self._faults:
                return True
        log.error("KV transfer failed: transport retry counter exceeded")
        return False
