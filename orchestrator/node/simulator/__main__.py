"""Starts a simulated program: `python -m orchestrator.node.simulator NAME ARGV...`."""

import gc
import importlib
import os
import sys

name, *argv = sys.argv[1:]

# These two settings halve the time to start. aiohttp would otherwise load every certificate
# authority, which only the router may need, since that is a real program.
gc.set_threshold(50_000)
if name != "router":
    os.environ["SSL_CERT_FILE"] = os.devnull

importlib.import_module(f"orchestrator.node.simulator.programs.{name}").main(argv, os.environ)
