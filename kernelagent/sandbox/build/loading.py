"""Loads a built extension into a worker."""

import importlib.machinery
import importlib.util
import itertools
from types import ModuleType

import torch

from kernelagent.sandbox.build.request import Built

_serial = itertools.count()


def load(built: Built) -> ModuleType | str:
    """What `load_inline` would return: the module, or the path of a library that registers operators."""
    path = str(built.library)
    if not built.is_python_module:
        torch.ops.load_library(path)
        return path
    # pybind11 keeps one module per full name, so two extensions with one name need packages of their own.
    name = f"extension{next(_serial)}.{built.module_name}"
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))
    loader.exec_module(module)
    module.__name__, module.__file__ = built.module_name, path
    return module
