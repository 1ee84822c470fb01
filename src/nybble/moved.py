"""Module paths of earlier releases, which programs import and pickles name."""

import importlib
import importlib.abc
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old path, with the modules that now hold its names.
HOMES: dict[str, str] = {
    "autograd.vectorwise": "autograd.legacy",
    "formats.optimizer_state": "formats.state.codecs formats.state.slots",
    "functional.update_settings": "formats.state.settings formats.state.rules",
    "functional.legacy.states": "formats.state_lists",
    "functional.tables": "formats.tables",
    "models.grids": "formats.grid",
    "models.scale_search": "formats.grid",
    "nn.checkpoint4bit": "nn.quantized_layer",
    "nn.lazy_weight": "nn.experts",
    "nn.tied": "nn.bnb.layers4bit nn.bnb.layers8bit",
    "ops.shortcuts": "moved",
    **dict.fromkeys(["nn.embedding4bit", "nn.layer4bit", "nn.linear4bit"], "nn.bnb.layers4bit"),
    **dict.fromkeys(["nn.embedding8bit", "nn.layer8bit", "nn.linear8bit"], "nn.bnb.layers8bit"),
    "models.generation": "generation.loop",
    "models.merge_folder": "models.merge.folder",
    "models.quantize_folder": "models.quantize.folder models.hub.record",
    "backends.cuda": "backends.gpu",
    "backends.cuda.four_bit_matmul": "backends.gpu.four_bit.cuda",
    "backends.triton": "backends.gpu",
    "optim.checkpoint": "optim.checkpoints.saved_state",
    "optim.options": "optim.engine.options",
    "optim.state": "optim.engine.state optim.engine.placement",
    "optim.torch_state": "optim.checkpoints.torch_state optim.optimizer",
}
# Modules that kept their names: the old package, the new one, and the modules.
for _old, _new, _names in (
    ("models", "generation", "lean_steps static_decoding"),
    ("models", "models.calibrate", "batches calibration gptq texts"),
    ("models", "models.evaluate", "evaluation plotting"),
    ("models", "models.hub", "folders loading prequantized sources stored_config streaming"),
    ("models", "models.merge", "survival"),
    ("models", "models.quantize", "dequantize methods plan recipe replacement report"),
    ("models", "models.quantize", "selection weights"),
    ("optim", "optim.checkpoints", "saved_slot"),
    ("optim", "optim.engine", "overrides sharding stepping"),
    ("nn", "nn.bnb", "int8params params4bit"),
):
    HOMES |= {f"{_old}.{name}": f"{_new}.{name}" for name in _names.split()}

# The kernels' modules: the old package, and for each new module the old ones that it stands for.
for _old, _homes in {
    "cuda": {"gpu.runtime.cuda": "driver nvrtc"},
    "native": {"native.bindings": "blockwise four_bit int8"},
    "sycl": {"sycl.bindings": "blockwise four_bit int8 layout sparse statistics"},
    "triton": {
        "gpu.blockwise.codec": "blockwise",
        "gpu.blockwise.{}": "blocks byte_codes centered dynamic_map",
        "gpu.four_bit.codec": "four_bit",
        "gpu.four_bit.product": "four_bit_matmul",
        "gpu.four_bit.{}": "four_bit_kernels four_bit_overlapped four_bit_tiles halves nibbles",
        "gpu.int8.product": "int8",
        "gpu.int8.{}": "int8_kernels int8_streamed int8_tiles padding",
        "gpu.optimizer.step": "optimizer",
        "gpu.optimizer.{}": "optimizer_kernels rules",
        "gpu.runtime.{}": "fallback hopper launch split_sum",
        "plan": "replay",
    },
}.items():
    for _new, _names in _homes.items():
        for _name in _names.split():
            _short = re.sub("^(four_bit|int8|optimizer)_", "", _name)
            HOMES[f"backends.{_old}.{_name}"] = f"backends.{_new.format(_short)}"

Shortcuts = tuple  # pickled layers of format version 1 hold a cache of this class, always empty


def forward_to(homes: str, *only: str) -> Callable[[str], Any]:
    """Return a module's `__getattr__`, which looks in the modules `homes`, for `only` if given."""

    def find(name: str) -> Any:
        is_forwarded = name in only if only else not name.startswith("__")
        for home in homes.split() if is_forwarded else ():
            if name in vars(module := importlib.import_module(f"nybble.{home}")):
                return vars(module)[name]
        raise AttributeError(f"nybble.{homes.split()[0]} has no attribute {name!r}")

    return find


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, _, old = fullname.partition(".")
        is_moved = top == "nybble" and old in HOMES
        return ModuleSpec(fullname, self, is_package=True) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forward_to(HOMES[module.__name__.partition(".")[2]])


def old_submodules(package: str) -> Callable[[str], ModuleType]:
    """Return a package's `__getattr__`, so that its old modules need no import of their own."""

    def find(name: str) -> ModuleType:
        if f"{package}.{name}".partition(".")[2] not in HOMES:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return find


sys.meta_path.append(_Finder())
