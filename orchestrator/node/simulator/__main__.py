"""Starts a simulated engine: `python -m orchestrator.node.simulator ENGINE ARGV...`."""

import gc
import importlib
import os
import sys

# These halve its start: aiohttp would load every certificate authority, which no server needs.
gc.set_threshold(50_000)
if sys.argv[1] != "router":  # It is a real one, which may well need them.
    os.environ["SSL_CERT_FILE"] = os.devnull

importlib.import_module(f"orchestrator.node.simulator.{sys.argv[1]}").main(sys.argv[2:], os.environ)
