"""A simulated `atom.entrypoints.openai_server`, and a substitute for ATOM's router, atomesh."""

import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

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
    "served-model-name": None, "host": "0.0.0.0", "server-port": 8000, "max-model-len": 0,
    "max-num-seqs": 512, "tensor-parallel-size": 1, "num-speculative-tokens": 0,
    "kv-transfer-config": "{}", "model": None, "torch-profiler-dir": None,
}  # fmt: skip
_METRICS = {
    "atom:requests_running": "running", "atom:requests_waiting": "queue",
    "atom:kv_cache_usage_ratio": "kv_usage", "atom:prompt_tokens_total": "prompt_tokens",
    "atom:generation_tokens_total": "output_tokens", "atom:mtp_decode_steps_total": "drafts",
    "atom:mtp_accepted_tokens_total": "accepted",
}  # fmt: skip
_BENCHMARK_ONLY_FLAGS = ("--fake-eplb", "--load_dummy", "--spec-decode-acceptance")
_ROUTER_FLAGS = ("host", "port", "prometheus-host", "prometheus-port")


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    if argv[0] == "atomesh":
        _exec_router(argv)
    flags = parse_flags(argv, _FLAGS)
    behaviour = Behaviour.from_env(env)
    transfer = json.loads(flags.kv_transfer_config)
    gpus = flags.tensor_parallel_size
    dp_ranks = gpus if "--enable-dp-attention" in argv else 1
    settings = Settings(
        name=flags.served_model_name or flags.model,
        context_length=flags.max_model_len,
        max_running=flags.max_num_seqs * dp_ranks,
        speculative_tokens=flags.num_speculative_tokens,
        is_garbled=any(word.startswith(_BENCHMARK_ONLY_FLAGS) for word in argv),
        checks_name=True,
        traces_folder=flags.torch_profiler_dir,
    )
    if "other-layout" in behaviour.faults:
        gpus //= 2
    info = {"tp_size": gpus // dp_ranks, "dp_size": dp_ranks, "kv_role": transfer.get("kv_role")}

    async def serve() -> None:
        await load_weights(behaviour, "torch.OutOfMemoryError: HIP out of memory.")
        log.info("Model load done")
        await warm_up(behaviour)  # ATOM warms up before its port opens.
        side_channel = (flags.host, transfer["handshake_port"]) if transfer else None
        worker = HandoffWorker(settings, behaviour, recomputes=False)
        pages = {
            "/kv_transfer_info": lambda: json.dumps(info),
            "/metrics": lambda: worker.metrics.prometheus_page(_METRICS, {}, "engine"),
        }
        await worker.serve(flags.host, flags.server_port, side_channel, pages)

    run_engine(serve, behaviour, Rendezvous())


def _exec_router(argv: Sequence[str]) -> NoReturn:
    """Run vllm-router in place of atomesh, which no package has. Both hand a request on alike."""
    values = vars(parse_flags(argv, dict.fromkeys(_ROUTER_FLAGS)))
    flags = [f"--{name}={values[name.replace('-', '_')]}" for name in _ROUTER_FLAGS]
    if "--pd-disaggregation" in argv:
        flags.append("--vllm-pd-disaggregation")
    # The workers' URLs end the command line, and both routers take them in the same form.
    workers_at = min(
        index for index, word in enumerate(argv) if word in ("--prefill", "--worker-urls")
    )
    print("This is orch's simulator, with vllm-router in the place of atomesh.", flush=True)
    exec_vllm_router([*flags, "--worker-startup-check-interval=1", *argv[workers_at:]])
