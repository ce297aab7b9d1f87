"""The meeting of a prefill and a decode worker in a request's bootstrap room."""

import asyncio
from typing import Any

import aiohttp
from aiohttp import web


class TransferError(Exception):
    pass


class Rooms:
    """Prefill's side. Either party may arrive first, and each waits for the other."""

    def __init__(self, layout: dict[str, str], timeout: float) -> None:
        self._layout, self._timeout = layout, timeout
        self._rooms: dict[int, asyncio.Barrier] = {}

    def application(self) -> web.Application:
        async def health(request: web.Request) -> web.Response:
            return web.Response(text="OK")

        async def claim(request: web.Request) -> web.Response:
            try:
                await self.meet(int(request.match_info["room"]))
            except TransferError as error:
                raise web.HTTPGatewayTimeout(text=str(error)) from None
            return web.json_response(self._layout)

        application = web.Application()
        application.add_routes([web.get("/health", health), web.get("/room/{room}", claim)])
        return application

    async def meet(self, room: int) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._rooms.setdefault(room, asyncio.Barrier(2)).wait()
        except TimeoutError:
            raise TransferError(f"nobody else came to bootstrap room {room}") from None
        finally:
            self._rooms.pop(room, None)


async def claim_room(
    session: aiohttp.ClientSession, body: dict[str, Any], own_port: int, layout: dict[str, str]
) -> None:
    """Decode's side. Like SGLang, it tries its own bootstrap port if the router names none."""
    url = f"http://{body.get('bootstrap_host')}:{body.get('bootstrap_port') or own_port}"
    try:
        async with session.get(f"{url}/room/{body['bootstrap_room']}") as response:
            response.raise_for_status()
            theirs = await response.json()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TransferError(f"no answer from the bootstrap server at {url}: {error}") from None
    for name, ours in layout.items():
        if theirs[name] != ours:
            raise TransferError(f"{name} mismatch: prefill has {theirs[name]}, decode has {ours}")
