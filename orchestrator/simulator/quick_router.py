"""The real router, less the second that its launcher spends importing its --mini-lb balancer."""

import runpy
import sys
import types
from collections.abc import Mapping, Sequence


def main(argv: Sequence[str], env: Mapping[str, str]) -> None:
    _, _, launcher, *words = argv
    unused = types.ModuleType(launcher.replace("launch_router", "mini_lb"))
    vars(unused)["MiniLoadBalancer"] = None
    sys.modules[unused.__name__], sys.argv = unused, [launcher, *words]
    runpy.run_module(launcher, run_name="__main__")
