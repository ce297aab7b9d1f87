"""What the engines' routers share. All three descend from SGLang's."""

from collections.abc import Sequence

from orchestrator.engines.base import Flags
from orchestrator.plan import Process, Worker

MANAGED_ROUTER_FLAGS = {
    "port": "ports.router in the cluster file",
    "prometheus-port": "ports.router_metrics in the cluster file",
    "prefill": "prefill.workers",
    "decode": "decode.workers",
    "worker-urls": "server.workers",
    "pd-disaggregation": "the groups (prefill and decode, or server)",
    "vllm-pd-disaggregation": "the groups (prefill and decode, or server)",
}


def router_flags(router: Process) -> Flags:
    return {
        "host": router.address,
        "port": router.ports["http"],
        "prometheus-host": router.address,
        "prometheus-port": router.ports["metrics"],
        # A busy worker may take 20 s to answer, and the default ejects it after 5.
        "health-check-timeout-secs": 30,
    }


def worker_list(workers: Sequence[Worker]) -> tuple[str, ...]:
    leaders = [worker.leader for worker in workers]
    if leaders[0].role == "server":
        return ("--worker-urls", *(leader.url for leader in leaders))
    listed = []
    for leader in leaders:
        # Without a bootstrap port, SGLang's decode would look for prefill on its own setting.
        bootstrap = [str(leader.ports["bootstrap"])] if "bootstrap" in leader.ports else []
        listed += [f"--{leader.role}", leader.url, *bootstrap]
    return tuple(listed)


def router_parser(package: str) -> str:
    """Python that only parses a router's flags."""
    return (
        f"import argparse; from {package}.router_args import RouterArgs; "
        "RouterArgs.add_cli_args(parser := argparse.ArgumentParser()); parser.parse_args()"
    )
