"""A simulated `vllm serve`."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.handoff import HandoffWorker
from orchestrator.node.simulator.model import Settings
from orchestrator.node.simulator.process import Ranks, load_weights, log, parse, run, warm_up

HEARTBEAT_SECONDS = 3

_FLAGS: dict[str, str | int | None] = {
    "served-model-name": None, "host": "0.0.0.0", "port": 8000, "api-key": None,
    "max-model-len": "", "max-num-seqs": 1024, "tensor-parallel-size": 1, "data-parallel-size": 1,
    "data-parallel-size-local": 0, "data-parallel-address": None, "data-parallel-rpc-port": 29550,
    "nnodes": 1, "master-addr": None, "master-port": 29501, "load-format": "auto",
    "kv-transfer-config": "{}", "speculative-config": "{}", "data-parallel-start-rank": 0,
    "data-parallel-rank": None, "num-gpu-blocks-override": 0, "profiler-config": "{}",
}  # fmt: skip
_BLOCK_TOKENS = 16
_METRICS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "queue",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:generation_tokens_total": "output_tokens",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
}
_TIMERS = {
    "vllm:e2e_request_latency_seconds": "request",
    "vllm:request_queue_time_seconds": "queue",
    "vllm:request_prefill_time_seconds": "forward",
    "vllm:nixl_xfer_time_seconds": "transfer",
}
_OUT_OF_MEMORY = "ValueError: No available memory for the cache blocks."


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    if argv[0] == "vllm-router":
        become_router(argv[1:])
    arguments, behaviour = parse(argv, _FLAGS), Behaviour.from_env(env)
    transfer, speculation = map(
        json.loads, (arguments.kv_transfer_config, arguments.speculative_config)
    )
    extras = transfer.get("kv_connector_extra_config", {})
    settings = Settings(
        arguments.served_model_name,
        arguments.api_key,
        int(arguments.max_model_len) if re.fullmatch(r"\d+", arguments.max_model_len) else 0,
        arguments.max_num_seqs * arguments.data_parallel_size,
        speculation.get("num_speculative_tokens", 0),
        speculation.get("rejection_sample_method") == "synthetic"
        or arguments.load_format == "dummy",
        traces_folder=json.loads(arguments.profiler_config).get("torch_profiler_dir"),
    )

    async def serve() -> None:
        log.info("Initializing a V1 LLM engine")
        await load_weights(behaviour, _OUT_OF_MEMORY)
        log.info("Model loading took 0 GiB")
        await warm_up(behaviour)  # before its port opens
        if "--headless" in argv:
            return
        is_hybrid = "--data-parallel-hybrid-lb" in argv
        engines = arguments.data_parallel_size_local if is_hybrid else arguments.data_parallel_size
        engines = 1 if arguments.data_parallel_rank else engines
        engines //= 2 if "other-layout" in behaviour.faults else 1
        tokens = _BLOCK_TOKENS * arguments.num_gpu_blocks_override or settings.cache_tokens
        own = replace(settings, ranks=max(engines, 1), cache_tokens=tokens)
        worker, side_channel = HandoffWorker(own, behaviour, recomputes=True), None
        if port := extras.get("handshake_port") or env.get("VLLM_NIXL_SIDE_CHANNEL_PORT"):
            side_channel = (env.get("VLLM_NIXL_SIDE_CHANNEL_HOST", arguments.host), int(port))
        pages = {
            "/version": lambda: '{"version": "simulated"}',
            "/metrics": lambda: _metrics(worker, engines),
        }
        await worker.serve(arguments.host, arguments.port, side_channel, pages)
        if extras.get("proxy_ip"):
            await _register(arguments.host, transfer["kv_role"], extras)

    run(serve, behaviour, ranks_of(argv), env.get("VLLM_LOGGING_LEVEL", "info"))


def ranks_of(argv: Sequence[str]) -> Ranks:
    arguments = parse(argv, _FLAGS)
    leader = (arguments.data_parallel_address, arguments.data_parallel_rpc_port)
    if arguments.data_parallel_rank:
        return Ranks(arguments.data_parallel_size, arguments.data_parallel_rank == "0", *leader)
    is_leader = "--headless" not in argv and not arguments.data_parallel_start_rank
    if arguments.nnodes > 1 or not (local := arguments.data_parallel_size_local):
        return Ranks(arguments.nnodes, is_leader, arguments.master_addr, arguments.master_port)
    return Ranks(arguments.data_parallel_size // local, is_leader, *leader)


def become_router(words: Sequence[str]) -> None:
    """Runs the Python package of vllm-router, which orch depends on, in place of a binary."""
    program = [sys.executable, "-E", "-P", "-m", "orchestrator.node.simulator", "router"]
    os.execv(sys.executable, [*program, "vllm_router.launch_router", *words])


def _metrics(worker: HandoffWorker, engines: int) -> str:
    sources = {"external_kv_transfer": worker.transferred, "local_compute": worker.computed}
    lines = [f'vllm:cache_config_info{{engine="{number}"}} 1' for number in range(engines)]
    for source, count in sources.items():
        lines.append(f'vllm:prompt_tokens_by_source_total{{engine="0",source="{source}"}} {count}')
    return "\n".join([*lines, worker.ledger.page(_METRICS, _TIMERS, "engine")])


async def _register(host: str, role: str, extras: Mapping[str, Any]) -> None:
    """With MoRI-IO the router is given no workers. They call on it, for as long as they live."""
    import zmq.asyncio

    heartbeat = {
        "type": "P" if role == "kv_producer" else "D",
        "http_address": f"{host}:{extras['http_port']}",
        "zmq_address": f"host:{host},"
        + "handshake:{handshake_port},notify:{notify_port}".format_map(extras),
        "transfer_mode": "READ" if extras.get("read_mode") else "WRITE",
    }
    with zmq.asyncio.Context().socket(zmq.DEALER) as socket:
        socket.connect(f"tcp://{extras['proxy_ip']}:{extras['proxy_ping_port']}")
        while True:
            await socket.send(msgspec.msgpack.encode(heartbeat))
            await asyncio.sleep(HEARTBEAT_SECONDS)
