"""Runs a real router in a simulation. Its arguments are the router's module and its flags."""

import os
import runpy
import sys
import types
from collections.abc import Mapping, Sequence
from typing import NoReturn

_LAUNCHERS = ("sglang_router.launch_router", "vllm_router.launch_router")


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    launcher, *flags = argv
    # These routers spend most of their start importing FastAPI, for a balancer that only --mini-lb
    # uses. An empty module in that balancer's place saves the time.
    if launcher in _LAUNCHERS and not any(flag.startswith("--mini") for flag in flags):
        unused = types.ModuleType(f"{launcher.partition('.')[0]}.mini_lb")
        vars(unused)["MiniLoadBalancer"] = None
        sys.modules[unused.__name__] = unused
    sys.argv = list(argv)
    runpy.run_module(launcher, run_name="__main__", alter_sys=True)


def exec_vllm_router(flags: Sequence[str]) -> NoReturn:
    """Replace this process with the Python package of vllm-router, which orch depends on."""
    simulator = [sys.executable, "-E", "-P", "-m", "orchestrator.node.simulator"]
    os.execv(sys.executable, [*simulator, "router", "vllm_router.launch_router", *flags])
