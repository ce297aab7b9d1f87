"""A worker of vLLM's or ATOM's kind. The router asks prefill first, and hands its answer on."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web

from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.model import Model, Settings
from orchestrator.node.simulator.openai import Reply
from orchestrator.node.simulator.process import listen, log


class HandoffWorker:
    def __init__(self, settings: Settings, behaviour: Behaviour, *, recomputes: bool) -> None:
        """With `recomputes`, a failed transfer goes unseen: decode computes the prompt itself."""
        self.transferred = self.computed = 0
        self._model, self._faults = Model(settings, behaviour), behaviour.faults
        self._recomputes, self.ledger = recomputes, self._model.ledger
        self._side_channel: dict[str, Any] = {}

    async def serve(
        self,
        host: str,
        port: int,
        side_channel: tuple[str, int] | None,
        pages: Mapping[str, Callable[[], str]],
    ) -> None:
        async def page(request: web.Request) -> web.Response:
            return web.Response(text=pages[request.path]())

        if side_channel:
            await asyncio.start_server(
                lambda _, writer: writer.close(), *side_channel, backlog=4096
            )
            self._side_channel = dict(
                zip(("remote_host", "remote_port"), side_channel, strict=True)
            )
        self._model.is_healthy = True
        routes = [web.get("/health", self._health), *(web.get(path, page) for path in pages)]
        await listen(self._model.application(self._complete, routes), host, port)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if self._model.is_healthy else 503)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        reply = Reply(request, completion := await self._model.read(request))
        params = completion.body.get("kv_transfer_params") or {}
        async with self._model.working() as rank, self._model.in_cache(completion, rank):
            if params.get("do_remote_prefill") and await self._fetch(params, rank):
                self.transferred += completion.prompt_tokens
            elif params.get("do_remote_prefill") and not self._recomputes:
                return await reply.error("the KV transfer failed", 500)
            else:
                self.computed += completion.prompt_tokens
                await self._model.prefill(completion, rank)
            if params.get("do_remote_decode"):
                offer = {"do_remote_prefill": True, "do_remote_decode": False, **self._side_channel}
                reply.add(kv_transfer_params=offer)
                return await reply.tokens([" first"], 0, 1)
            return await self._model.decode(completion, reply, rank)

    async def _fetch(self, params: Mapping[str, Any], rank: int) -> bool:
        with contextlib.suppress(OSError), self.ledger.stage("transfer", rank):
            await self._model.transfer()
            if params.get("remote_host"):  # in MoRI-IO's write mode, prefill pushes instead
                peer = (params["remote_host"], params["remote_port"])
                _, writer = await asyncio.open_connection(*peer)
                writer.close()
            if "transfer-fails" not in self._faults:
                return True
        log.error("KV transfer failed: transport retry counter exceeded")
        return False
