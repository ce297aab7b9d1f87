"""A simulated `sglang.launch_server`: how it starts and stops."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence

import uvloop
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from orchestrator.simulator.faults import Behaviour
from orchestrator.simulator.sglang_server import Server, die

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]

log = logging.getLogger("simulator")


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    arguments, behaviour = _parse(argv), Behaviour.from_env(env)
    logging.basicConfig(format="[%(asctime)s simulated] %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(arguments.log_level.upper())
    log.warning("This is orch's simulator, as pid %d. No model is loaded.", os.getpid())
    log.info("server_args=%s", arguments)  # as SGLang does, with the key
    if "ignore-sigterm" in behaviour.faults:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _start_child()
    uvloop.run(_run(arguments, behaviour, env))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sglang.launch_server", allow_abbrev=False, add_help=False
    )
    texts = {
        "model-path": None, "served-model-name": None, "host": "127.0.0.1", "log-level": "info",
        "disaggregation-mode": "null", "dist-init-addr": None, "kv-cache-dtype": "auto",
        "ep-dispatch-algorithm": None, "moe-a2a-backend": "none", "load-balance-method": "auto",
        "api-key": None,
    }  # fmt: skip
    numbers = {
        "port": 30000, "disaggregation-bootstrap-port": 8998, "tp-size": 1, "dp-size": 1,
        "nnodes": 1, "node-rank": 0, "context-length": None, "max-running-requests": 4096,
        "stream-interval": 1, "page-size": 1, "speculative-num-steps": 0,
    }  # fmt: skip
    for kind, defaults in ((str, texts), (int, numbers)):
        for name, default in defaults.items():
            parser.add_argument(f"--{name}", type=kind, default=default)
    return parser.parse_known_args(argv)[0]


def _start_child() -> None:
    """Like a tokenizer worker at its worst: outside the process group, and outliving its parent."""
    if os.fork() == 0:
        os.setsid()
        while True:
            time.sleep(3600)


async def _run(arguments: argparse.Namespace, behaviour: Behaviour, env: Mapping[str, str]) -> None:
    log.info("Init torch distributed begin.")
    peers = await _rendezvous(arguments) if arguments.nnodes > 1 else []
    async with asyncio.TaskGroup() as tasks:
        for reader, _ in peers:
            tasks.create_task(_die_with_peer(reader))
        await _serve(arguments, behaviour, env)


async def _die_with_peer(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read()
    die("Scheduler hit an exception: RuntimeError: Connection closed by peer")


async def _serve(
    arguments: argparse.Namespace, behaviour: Behaviour, env: Mapping[str, str]
) -> None:
    await _load_weights(behaviour)
    server = Server(arguments, behaviour, env)
    if server.rooms and arguments.node_rank == 0:
        try:
            port = arguments.disaggregation_bootstrap_port
            await _listen(server.rooms.application(), arguments.host, port)
        except OSError as error:
            log.error("Server error: %s", error)  # SGLang carries on too
    try:
        await _listen(server.application(), arguments.host, arguments.port)
    except OSError as error:
        log.error("%s", error)
        os._exit(1)
    await behaviour.spend(0.3, "warm-up")
    if "hang-on-warm-up" in behaviour.faults:
        await asyncio.Event().wait()
    server.is_warm = True
    log.info("The server is fired up and ready to roll!")
    await asyncio.Event().wait()


async def _rendezvous(arguments: argparse.Namespace) -> list[Link]:
    """No rank loads until all have met at the leader's address."""
    host, _, port = arguments.dist_init_addr.rpartition(":")
    if arguments.node_rank == 0:
        arrivals: asyncio.Queue[Link] = asyncio.Queue()
        await asyncio.start_server(lambda *link: arrivals.put_nowait(link), host, int(port))
        links = [await arrivals.get() for _ in range(arguments.nnodes - 1)]
        for _, writer in links:
            writer.write(b"\n")
        return links
    while True:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(host, int(port))
            await reader.readline()
            return [(reader, writer)]
        await asyncio.sleep(0.1)


async def _load_weights(behaviour: Behaviour) -> None:
    log.info("Load weight begin.")
    await behaviour.spend(0.5, "load")
    while "spin-on-load" in behaviour.faults:
        pass
    if "hang-on-load" in behaviour.faults:
        await asyncio.Event().wait()
    if "crash-on-load" in behaviour.faults:
        log.error("Scheduler hit an exception: Traceback (most recent call last):")
        log.error("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.")
        os._exit(1)
    log.info("Load weight end.")
    log.info("Capture cuda graph begin.")
    await behaviour.spend(0.2)
    log.info("max_total_num_tokens=1048576")


async def _listen(application: web.Application, host: str, port: int) -> None:
    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, logger=_quiet_logger()
    )
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()


def _quiet_logger() -> logging.Logger:
    """The router tries gRPC on every worker, for which aiohttp would log a traceback."""
    logger = logging.getLogger("http")
    logger.addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    return logger
