"""Gives nybble's packages a second name under `bitsandbytes`, without loading them twice."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import nybble
from nybble.nn.bnb.layers4bit import Layer4bit
from nybble.nn.bnb.layers8bit import Layer8bit

PACKAGES = ("autograd", "functional", "nn", "optim", "research", "utils")


def _real_name(name: str) -> str:
    return "nybble" + name.removeprefix("bitsandbytes")


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, package, *_ = *fullname.split("."), None
        if top != "bitsandbytes" or package not in PACKAGES:
            return None
        real = importlib.util.find_spec(_real_name(fullname))
        if real is None:
            return None
        is_package = real.submodule_search_locations is not None
        return ModuleSpec(fullname, self, origin=real.origin, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__))


def alias_submodules() -> None:
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
    # transformers keeps embeddings in 32-bit state only for a class with bitsandbytes in its path.
    # Unsloth dequantizes a layer that has no such class among its bases. The layers' own classes
    # keep their paths, so that pickles open without the stand-in.
    optimizers = (getattr(nybble.optim, name) for name in nybble.optim.__all__)
    for item in (*optimizers, Layer4bit, Layer8bit):
        if isinstance(item, type) and item.__module__.startswith("nybble."):
            item.__module__ = "bitsandbytes" + item.__module__.removeprefix("nybble")
            importlib.import_module(item.__module__)
    for package in PACKAGES:
        importlib.import_module(f"bitsandbytes.{package}")
