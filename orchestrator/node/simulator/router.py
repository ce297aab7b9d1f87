"""The real router of a rehearsal, started sooner. It takes the launcher's module and its flags."""

import runpy
import sys
import types
from collections.abc import Mapping, Sequence

_LAUNCHERS = ("sglang_router.launch_router", "vllm_router.launch_router")


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    launcher, *flags = argv
    # Most of their start is the import of FastAPI, for a balancer that only --mini-lb uses.
    if launcher in _LAUNCHERS and not any(flag.startswith("--mini") for flag in flags):
        unused = types.ModuleType(f"{launcher.partition('.')[0]}.mini_lb")
        vars(unused)["MiniLoadBalancer"] = None
        sys.modules[unused.__name__] = unused
    sys.argv = list(argv)
    runpy.run_module(launcher, run_name="__main__", alter_sys=True)
