"""Runs in a worker's container, with the worker's Python, and prints what the worker would lack.

This file is sent as text, so it uses only Python 3.8's standard library. It touches no GPU.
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
    """Describe the model's files that cannot be opened. Return None if the folder is not there."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError) and not os.path.islink(folder)
        return None if is_absent else [_fault(folder, error)]
    model_files = [name for name in names if name.endswith(_MODEL_SUFFIXES)]
    return unreadable([os.path.join(folder, name) for name in model_files])


def unreadable(paths: list[str]) -> list[str]:
    """Describe each of these files that cannot be opened, with the reason."""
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
    """Say why libibverbs cannot open these RDMA devices, or return "" if it can."""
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
        context = verbs.ibv_open_device(devices[name])
        if not context:
            return f"cannot open {name} ({os.strerror(ctypes.get_errno())})"
        verbs.ibv_close_device(ctypes.c_void_p(context))
    return ""


def main() -> None:
    os.dup2(1, 2)  # libibverbs gives its reasons on stderr.
    wanted = json.loads(sys.argv[1])
    problems = {
        "modules": missing_modules(wanted["modules"]),
        "files": unreadable(wanted["files"]),
        "model": unreadable_model_files(wanted["folder"]) if wanted["folder"] else [],
        "verbs": verbs_problem(wanted["devices"]) if wanted["devices"] else "",
    }
    print(PREFIX + json.dumps(problems))


if __name__ == "__main__":
    main()
