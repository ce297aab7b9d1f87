"""Run by the engine's interpreter: parses each argv on stdin, and prints what was understood."""

import argparse
import json
import sys
from importlib.metadata import version

from sglang.srt.server_args import ServerArgs
from sglang_router.router_args import RouterArgs

parsers = {}
for module, arguments in (("sglang", ServerArgs), ("sglang_router", RouterArgs)):
    parsers[module] = argparse.ArgumentParser(allow_abbrev=False)
    arguments.add_cli_args(parsers[module])

parsed = []
for argv in json.load(sys.stdin):
    try:
        parsed.append(parsers[argv[2].partition(".")[0]].parse_args(argv[3:]).port)
    except SystemExit:
        parsed.append(None)
print(json.dumps({"version": version("sglang"), "ports": parsed}))
