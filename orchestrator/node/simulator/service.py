"""A service in a rehearsal. It takes an address and a port, and answers every request there."""

from collections.abc import Mapping, Sequence

from aiohttp import web

from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.process import Ranks, listen, run


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    async def answer(request: web.Request) -> web.Response:
        return web.Response(text="simulated")

    application = web.Application()
    application.add_routes([web.get("/{path:.*}", answer)])
    run(lambda: listen(application, argv[0], int(argv[1])), Behaviour.from_env({}), Ranks(), "info")
