"""Run as `python -m orchestrator.simulator ENGINE ARGV...`, with the engine's own argv and env."""

import os
import sys

from orchestrator.simulator import sglang

SIMULATORS = {"sglang": sglang.main}

SIMULATORS[sys.argv[1]](sys.argv[2:], os.environ)
