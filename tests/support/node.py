"""What a healthy GPU node has, as files: a model, an engine and the vendors' tools."""

import json
import shlex
import sys

from tests.support.tokenizer import write_tokenizer

# What `python` is on such a node: the simulator stands in for SGLang, and parses its flags too.
# It claims to have every module.
PYTHON = f"""#!/bin/sh
case "$2" in
sglang.launch_server) exec {sys.executable} -m orchestrator.node.simulator sglang "$0" "$@";;
*"from sglang.srt"*) case "$*" in *--enable-mfu-metrics*)
    echo "-c: error: unrecognized arguments: --enable-mfu-metrics" >&2; exit 2;; esac; exit 0;;
*orch-inside*) exec {sys.executable} -c "import importlib.util; importlib.util.find_spec = bool
exec(__import__('sys').argv.pop(1))" "$2" "$3";;
esac
exec {sys.executable} "$@"
"""

QOS = """
  Classification type         : DSCP
  DSCP-to-priority :
    DSCP bitmap               : 0xfffefffffbffffff ==> priority : 0
    DSCP                      : 0-25, 27-47, 49-63 ==> priority : 0
    DSCP bitmap               : 0x0000000004000000 ==> priority : 3
    DSCP                      : 26 ==> priority : 3
  PFC :
    PFC priority bitmap       : 0x8
    PFC no-drop priorities    : 3
"""


def write_program(orch, name, text):
    (path := orch.write(f"bin/{name}", text)).chmod(0o755)
    if not orch.env["PATH"].startswith(str(path.parent)):
        orch.env["PATH"] = f"{path.parent}:{orch.env['PATH']}"
    return path


def write_printer(orch, name, outputs):
    """A program that prints the output of the first key that is among its arguments."""
    cases = "".join(f"*{key}*) printf %s {shlex.quote(text)};;\n" for key, text in outputs.items())
    write_program(orch, name, f'#!/bin/sh\ncase "$*" in\n{cases}esac\n')


def amd_smi(count=8, arch="gfx950", used=(), mib=294896, wrap=lambda rows: {"gpu_data": rows}):
    def rows(each):
        return json.dumps(wrap([{"gpu": n, **each(n)} for n in range(count)]), indent=4)

    def memory(n):
        sizes = {"total_vram": mib, "used_vram": 200000 if n in used else 283}
        return {"mem_usage": {key: {"value": mb, "unit": "MB"} for key, mb in sizes.items()}}

    def holders(n):
        idle = [process("exporter", pid, 0) for pid in range(100, 109)]
        busy = [*idle, process("sglang::schedul", 710898, 200000 << 20)]
        return {"process_list": busy if n in used else [{"process_info": "No running processes"}]}

    def process(name, pid, size):
        usage = {"vram_mem": {"value": size, "unit": "B"}}
        return {"process_info": {"name": name, "pid": pid, "memory_usage": usage}}

    asic = rows(lambda n: {"asic": {"target_graphics_version": arch}})
    return {"asic": asic, "mem-usage": rows(memory), "process": rows(holders)}


def write_model(model_dir):
    folder = write_tokenizer(model_dir / "DeepSeek-R1-0528-MXFP4-v2")
    (folder / "config.json").write_text("{}")
    shards = {f"layer{n}": f"model-{n}.safetensors" for n in (1, 2)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for layer, name in shards.items():
        header = json.dumps(
            {layer: {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}
        ).encode()
        (folder / name).write_bytes(len(header).to_bytes(8, "little") + header + bytes(64))
    return folder
