"""Choosing among the builds for each target."""

import functools
import os
from pathlib import Path

import torch
from torch import Tensor

from nybble.backends.native.library import find_library
from nybble.backends.sycl.library import SyclLibrary
from nybble.backends.sycl.runtime import load_runtime
from nybble.errors import BackendError, BackendMissing

# Each build can run CPU tensors, the first one fastest.
TARGETS = ("cpu", "intel", "nvidia")
GPU_TARGETS = {"xpu": "intel", "cuda": "nvidia"}
_CPU = torch.device("cpu")


def built_targets() -> dict[str, Path]:
    paths = {target: find_library(f"nybble_sycl_{target}") for target in TARGETS}
    return {target: path for target, path in paths.items() if path is not None}


def _target_for(device_type: str) -> str:
    if device_type != "cpu":
        return GPU_TARGETS[device_type]
    built = list(built_targets())
    target = os.environ.get("NYBBLE_SYCL_TARGET", "").lower() or built[0]
    if target not in built:
        choices = ", ".join(built)
        raise BackendError(f"NYBBLE_SYCL_TARGET must name a build ({choices}), got {target!r}")
    return target


@functools.cache
def _load(target: str, device: torch.device) -> SyclLibrary:
    load_runtime()
    return SyclLibrary(built_targets()[target], device)


@functools.cache
def library_on(device: torch.device) -> SyclLibrary:
    return _load(_target_for(device.type), device)


def library_for(tensor: Tensor) -> SyclLibrary:
    return library_on(tensor.device)


def survey() -> dict[str, str]:
    """Describe what runs each type of device that the builds can serve; raise if there is none."""
    built = built_targets()
    if not built:
        raise BackendMissing(
            "it was not built; for Intel GPUs, install the wheel from `make sycl-wheel` "
            "(see docs/sycl.md)"
        )
    library_on(_CPU)  # a library that cannot be loaded is a fault, whatever devices there are
    found = {}
    for device_type, target in GPU_TARGETS.items():
        module = torch.get_device_module(device_type)
        if target in built and module.is_available():
            found[device_type] = _describe(torch.device(device_type, module.current_device()))
    try:
        found["cpu"] = _describe(_CPU)
    except BackendError as error:
        if not found:
            needs = "SYCL's CPU device comes with the package intel-opencl-rt"
            raise BackendError(f"{error} ({needs}, and PyTorch sees no GPU for it)") from error
    return found


def _describe(device: torch.device) -> str:
    return f"{_target_for(device.type).upper()} build on {library_on(device).describe_device()}"
