"""Runs where a worker will run, with that Python, and prints what the worker would miss.

It is sent as text, so it uses only Python 3.8's standard library. It touches no GPU.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import os
import sys

PREFIX = "orch-inside:"
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".gguf", ".model", ".py")


def missing_modules(names: list[str]) -> list[str]:
    # Looking for a submodule would import its package, which may start the GPU.
    return [name for name in names if not importlib.util.find_spec(name.partition(".")[0])]


def unreadable_model_files(folder: str) -> list[str] | None:
    """Gives each with the reason, or None if nothing is mounted there."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError) and not os.path.islink(folder)
        return None if is_absent else [_fault(folder, error)]
    return unreadable([os.path.join(folder, x) for x in names if x.endswith(_MODEL_SUFFIXES)])


def unreadable(paths: list[str]) -> list[str]:
    faults = []
    for path in paths:
        try:
            os.close(os.open(path, os.O_RDONLY))
        except OSError as error:
            faults.append(_fault(path, error))
    return faults


def _fault(path: str, error: OSError) -> str:
    link = f", a link to {os.readlink(path)}" if os.path.islink(path) else ""
    return f"{path}{link} ({error.strerror})"


def verbs_problem(wanted: list[str]) -> str:
    """Says why libibverbs cannot open these RDMA devices, or gives "" if it can."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
    except OSError as error:
        return f"cannot be loaded ({error})"
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    verbs.ibv_open_device.restype = ctypes.c_void_p
    count = ctypes.c_int(0)
    listed = verbs.ibv_get_device_list(ctypes.byref(count))
    handles = [ctypes.c_void_p(listed[index]) for index in range(count.value)]
    devices = {verbs.ibv_get_device_name(handle).decode(): handle for handle in handles}
    if absent := [name for name in wanted if name not in devices]:
        return f"does not find {', '.join(absent)} (it finds {', '.join(devices) or 'no device'})"
    for name in wanted:
        if not (context := verbs.ibv_open_device(devices[name])):
            return f"cannot open {name} ({os.strerror(ctypes.get_errno())})"
        verbs.ibv_close_device(ctypes.c_void_p(context))
    return ""


def main() -> None:
    os.dup2(1, 2)  # libibverbs gives its reasons on stderr
    asked = json.loads(sys.argv[1])
    found = {
        "modules": missing_modules(asked["modules"]),
        "files": unreadable(asked["files"]),
        "model": unreadable_model_files(asked["folder"]) if asked["folder"] else [],
        "verbs": verbs_problem(asked["devices"]) if asked["devices"] else "",
    }
    print(PREFIX + json.dumps(found))


if __name__ == "__main__":
    main()
