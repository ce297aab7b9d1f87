"""The start-up of every simulated engine: it forks, meets its other nodes, loads and listens."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

import uvloop
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from orchestrator.node.simulator.faults import Behaviour, log

# The flags that a program reads, without their dashes, each with its default value.
Flags = dict[str, str | int | None]
_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Rendezvous(NamedTuple):
    """Where the nodes of one worker meet before they load. The default is for a single node."""

    nodes: int = 1
    is_leader: bool = True
    leader_host: str = ""
    leader_port: int = 0


def parse_flags(
    argv: Sequence[str], defaults: Mapping[str, str | int | None]
) -> argparse.Namespace:
    """Parse the flags in `defaults`, and ignore the rest. An int default makes its flag an int."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int if type(default) is int else str, default=default)
    return parser.parse_known_args(argv)[0]


def run_engine(
    serve: Callable[[], Awaitable[None]],
    behaviour: Behaviour,
    rendezvous: Rendezvous,
    log_level: str = "info",
) -> None:
    """Meet the worker's other nodes, call `serve`, and then keep running until killed."""
    logging.basicConfig(format="[%(asctime)s simulated] %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(log_level.upper())
    log.warning("This is orch's simulator, as pid %d. No model is loaded.", os.getpid())
    if "ignore-sigterm" in behaviour.faults:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _start_stray_child()

    async def main() -> None:
        peers = await _meet_other_nodes(rendezvous) if rendezvous.nodes > 1 else []
        await asyncio.gather(serve(), *(_die_with_peer(reader) for reader, _ in peers))
        await asyncio.Event().wait()

    uvloop.run(main())


async def load_weights(behaviour: Behaviour, out_of_memory: str) -> None:
    """Pretend to load weights. With the fault crash-on-load, log `out_of_memory` and exit."""
    await behaviour.keep_busy(0.5, "load")
    while "spin-on-load" in behaviour.faults:
        pass
    if "hang-on-load" in behaviour.faults:
        await asyncio.Event().wait()
    if "crash-on-load" in behaviour.faults:
        log.error("%s", out_of_memory)
        os._exit(1)


async def warm_up(behaviour: Behaviour) -> None:
    """Pretend to warm the engine up. With the fault hang-on-warm-up, never return."""
    await behaviour.keep_busy(0.3, "warm-up")
    if "hang-on-warm-up" in behaviour.faults:
        await asyncio.Event().wait()


async def listen(
    application: web.Application, host: str, port: int, *, exit_on_error: bool = True
) -> None:
    """Start serving an HTTP application in the background. Log an error if the port is taken."""
    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, logger=_http_logger()
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except OSError as error:
        log.error("Server error: %s", error)
        if exit_on_error:
            os._exit(1)


def die(message: str) -> None:
    """Log an error and end this process with SIGKILL, as an engine does when its child fails."""
    log.error("%s", message)
    os.kill(os.getpid(), signal.SIGKILL)


def _start_stray_child() -> None:
    """Fork a child that leaves the process group and outlives us, as a tokenizer worker may."""
    if os.fork() == 0:
        os.setsid()
        while True:
            time.sleep(3600)


async def _meet_other_nodes(rendezvous: Rendezvous) -> list[_Connection]:
    """Wait until all the worker's nodes have met at the leader, and return our connections."""
    address = (rendezvous.leader_host, rendezvous.leader_port)
    if rendezvous.is_leader:
        arrivals: asyncio.Queue[_Connection] = asyncio.Queue()
        await asyncio.start_server(lambda *connection: arrivals.put_nowait(connection), *address)
        connections = [await arrivals.get() for _ in range(rendezvous.nodes - 1)]
        for _, writer in connections:
            writer.write(b"\n")
        return connections
    while True:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(*address)
            await reader.readline()
            return [(reader, writer)]
        await asyncio.sleep(0.1)


async def _die_with_peer(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read()
    die("RuntimeError: Connection closed by peer")


def _http_logger() -> logging.Logger:
    """Return a logger that ignores malformed requests, such as the router's tries with gRPC."""
    logger = logging.getLogger("http")
    logger.addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    return logger
