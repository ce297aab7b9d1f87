"""Stands in for SGLang's CUDA kernels, which its CPU path imports and never calls."""

import importlib.abc
import importlib.machinery
import sys

# SGLang has a fallback for this one, and takes it only if the import fails.
MISSING = "scalar_type"


def __getattr__(name):
    if name.startswith("__") or name == MISSING:
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel's {name} needs a GPU")

    return kernel


class AnySubmodule(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.startswith(f"{__name__}.") and name != f"{__name__}.{MISSING}":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(AnySubmodule())
