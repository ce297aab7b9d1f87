"""A simulated `atom.entrypoints.openai_server`, and a stand-in for atomesh."""

import json
from collections.abc import Mapping, Sequence

from orchestrator.node.simulator.faults import Behaviour
from orchestrator.node.simulator.handoff import HandoffWorker
from orchestrator.node.simulator.model import Settings
from orchestrator.node.simulator.process import Ranks, load_weights, log, parse, run, warm_up
from orchestrator.node.simulator.vllm import become_router

_FLAGS: dict[str, str | int | None] = {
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
_GARBLING = ("--fake-eplb", "--load_dummy", "--spec-decode-acceptance")
_ROUTER_FLAGS = ("host", "port", "prometheus-host", "prometheus-port")


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    if argv[0] == "atomesh":
        _route(argv)
    arguments, behaviour = parse(argv, _FLAGS), Behaviour.from_env(env)
    transfer, gpus = json.loads(arguments.kv_transfer_config), arguments.tensor_parallel_size
    ranks = gpus if "--enable-dp-attention" in argv else 1
    settings = Settings(
        arguments.served_model_name or arguments.model,
        None,
        arguments.max_model_len,
        arguments.max_num_seqs * ranks,
        arguments.num_speculative_tokens,
        any(word.startswith(_GARBLING) for word in argv),
        checks_name=True,
        traces_folder=arguments.torch_profiler_dir,
    )
    gpus //= 2 if "other-layout" in behaviour.faults else 1
    info = {"tp_size": gpus // ranks, "dp_size": ranks, "kv_role": transfer.get("kv_role")}

    async def serve() -> None:
        await load_weights(behaviour, "torch.OutOfMemoryError: HIP out of memory.")
        log.info("Model load done")
        await warm_up(behaviour)  # before its port opens
        side_channel = (arguments.host, transfer["handshake_port"]) if transfer else None
        worker = HandoffWorker(settings, behaviour, recomputes=False)
        pages = {
            "/kv_transfer_info": lambda: json.dumps(info),
            "/metrics": lambda: worker.ledger.page(_METRICS, {}, "engine"),
        }
        await worker.serve(arguments.host, arguments.server_port, side_channel, pages)

    run(serve, behaviour, Ranks(), "info")


def _route(argv: Sequence[str]) -> None:
    """No package has atomesh. vllm-router is its cousin, and hands a request on in the same way."""
    given = vars(parse(argv, dict.fromkeys(_ROUTER_FLAGS)))
    words = [f"--{name}={given[name.replace('-', '_')]}" for name in _ROUTER_FLAGS]
    words += ["--vllm-pd-disaggregation"] * ("--pd-disaggregation" in argv)
    first = min(n for n, word in enumerate(argv) if word in ("--prefill", "--worker-urls"))
    print("This is orch's simulator, with vllm-router in the place of atomesh.", flush=True)
    become_router([*words, "--worker-startup-check-interval=1", *argv[first:]])
