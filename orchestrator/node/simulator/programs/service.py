"""A simulated helper service. It takes an address and a port, and answers every GET there."""

from collections.abc import Mapping, Sequence

from aiohttp import web

from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.process import Rendezvous, listen, run_engine


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    async def answer(request: web.Request) -> web.Response:
        return web.Response(text="simulated")

    address, port = argv[0], int(argv[1])
    application = web.Application()
    application.add_routes([web.get("/{path:.*}", answer)])
    run_engine(lambda: listen(application, address, port), Behaviour.from_env({}), Rendezvous())
