"""A simulated rank of `trtllm-serve`, and a substitute for `trtllm-serve disaggregated`."""

import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from orchestrator.node.simulator.faults import Behaviour, log
from orchestrator.node.simulator.handoff import HandoffWorker
from orchestrator.node.simulator.model import Settings
from orchestrator.node.simulator.process import (
    Flags,
    Rendezvous,
    load_weights,
    parse_flags,
    run_engine,
    warm_up,
)
from orchestrator.node.simulator.programs.router import exec_vllm_router

_FLAGS: Flags = {
    "host": "localhost", "port": 8000, "config": None, "config_file": None,
    "extra_llm_api_options": None,
}  # fmt: skip
_TIMERS = {
    "trtllm_e2e_request_latency_seconds": "request",
    "trtllm_request_queue_time_seconds": "queue",
}
_OUT_OF_MEMORY = "RuntimeError: [TensorRT-LLM][ERROR] CUDA runtime error: out of memory"


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    flags = parse_flags(argv, _FLAGS)
    behaviour = Behaviour.from_env(env)
    path = flags.config or flags.config_file or flags.extra_llm_api_options
    config = yaml.safe_load(Path(path).read_bytes()) or {}
    if argv[1] == "disaggregated":
        _exec_router(config)
    dp_ranks = config.get("tensor_parallel_size", 1) if config.get("enable_attention_dp") else 1
    settings = Settings(
        name=argv[1],
        context_length=config.get("max_seq_len", 0),
        max_running=config.get("max_batch_size", 2048) * dp_ranks,
        is_garbled=str(config.get("load_format")).lower() == "dummy",
    )

    async def serve() -> None:
        log.info("Loading weights")
        await load_weights(behaviour, _OUT_OF_MEMORY)
        await warm_up(behaviour)  # TensorRT-LLM warms up before its port opens.
        if not is_first_rank(env):
            return
        worker = HandoffWorker(settings, behaviour, recomputes=False)

        def metrics_page() -> str:
            return worker.metrics.prometheus_page({}, _TIMERS, "dp_rank")

        pages = {"/prometheus/metrics": metrics_page} if config.get("return_perf_metrics") else {}
        await worker.serve(flags.host, flags.port, None, pages)

    run_engine(serve, behaviour, Rendezvous())


def is_first_rank(env: Mapping[str, str]) -> bool:
    """Return whether this process is MPI rank 0, which is the only one that serves HTTP."""
    return env.get("OMPI_COMM_WORLD_RANK", env.get("SLURM_PROCID", "0")) == "0"


def _exec_router(config: Mapping[str, Any]) -> NoReturn:
    """Run vllm-router in place of TensorRT-LLM's own router, which comes only with the engine."""
    host = config["hostname"]
    # vllm-router needs a port for its metrics, and the plan has none for that.
    with socket.create_server((host, 0)) as unused:
        metrics_host, metrics_port = unused.getsockname()
    flags = [
        f"--host={host}",
        f"--port={config['port']}",
        "--vllm-pd-disaggregation",
        f"--prometheus-host={metrics_host}",
        f"--prometheus-port={metrics_port}",
    ]
    for flag, section in (("--prefill", "context_servers"), ("--decode", "generation_servers")):
        for url in config[section]["urls"]:
            flags += [flag, f"http://{url}"]
    print("This is orch's simulator, with vllm-router in the place of trtllm-serve.", flush=True)
    exec_vllm_router([*flags, "--worker-startup-check-interval=1"])
