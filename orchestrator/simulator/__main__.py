"""Run as `python -m orchestrator.simulator ENGINE ARGV...`, with the engine's own argv and env."""

import importlib
import os
import sys

importlib.import_module(f"orchestrator.simulator.{sys.argv[1]}").main(sys.argv[2:], os.environ)
