"""A simulated rank of `trtllm-serve`, and a stand-in for `trtllm-serve disaggregated`."""

import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.handoff import HandoffWorker
from orchestrator.node.simulator.model import Settings
from orchestrator.node.simulator.process import Ranks, load_weights, log, parse, run, warm_up
from orchestrator.node.simulator.vllm import become_router

_FLAGS: dict[str, str | int | None] = {
    "host": "localhost", "port": 8000, "config": None, "config_file": None,
    "extra_llm_api_options": None,
}  # fmt: skip
_TIMERS = {
    "trtllm_e2e_request_latency_seconds": "request",
    "trtllm_request_queue_time_seconds": "queue",
}
_OUT_OF_MEMORY = "RuntimeError: [TensorRT-LLM][ERROR] CUDA runtime error: out of memory"


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    arguments, behaviour = parse(argv, _FLAGS), Behaviour.from_env(env)
    path = arguments.config or arguments.config_file or arguments.extra_llm_api_options
    config = yaml.safe_load(Path(path).read_bytes()) or {}
    if argv[1] == "disaggregated":
        _route(config)
    ranks = config.get("tensor_parallel_size", 1) if config.get("enable_attention_dp") else 1
    settings = Settings(
        argv[1],
        None,
        config.get("max_seq_len", 0),
        config.get("max_batch_size", 2048) * ranks,
        0,
        str(config.get("load_format")).lower() == "dummy",
    )

    async def serve() -> None:
        log.info("Loading weights")
        await load_weights(behaviour, _OUT_OF_MEMORY)
        await warm_up(behaviour)  # before its port opens
        if is_first_rank(env):
            worker = HandoffWorker(settings, behaviour, recomputes=False)
            pages = {"/prometheus/metrics": lambda: worker.ledger.page({}, _TIMERS, "dp_rank")}
            has_metrics = config.get("return_perf_metrics")
            await worker.serve(arguments.host, arguments.port, None, pages if has_metrics else {})

    run(serve, behaviour, Ranks(), "info")


def is_first_rank(env: Mapping[str, str]) -> bool:
    return env.get("OMPI_COMM_WORLD_RANK", env.get("SLURM_PROCID", "0")) == "0"


def _route(config: Mapping[str, Any]) -> None:
    """The real one comes only with the engine. vllm-router hands a request on in the same way."""
    words = [f"--host={config['hostname']}", f"--port={config['port']}", "--vllm-pd-disaggregation"]
    with socket.create_server((config["hostname"], 0)) as free:  # The plan has none for metrics.
        words += "--prometheus-host={} --prometheus-port={}".format(*free.getsockname()).split()
    for flag, section in (("--prefill", "context_servers"), ("--decode", "generation_servers")):
        words += [word for url in config[section]["urls"] for word in (flag, f"http://{url}")]
    print("This is orch's simulator, with vllm-router in the place of trtllm-serve.", flush=True)
    become_router([*words, "--worker-startup-check-interval=1"])
