"""Gathering versions, devices and the result of checking each backend."""

import importlib.metadata
import os
import platform
from typing import Any

import torch

from nybble.backends import Backend
from nybble.diagnostics.learning import check_learning
from nybble.diagnostics.probes import check_backend
from nybble.errors import BackendError, BackendMissing
from nybble.formats.weight import DECODE_AND_MULTIPLY, FORMATS
from nybble.models.quantize.recipe import Recipe
from nybble.ops import OPS, linear
from nybble.ops.op import on_device
from nybble.ops.selection import (
    BACKEND_NAMES,
    backend_for,
    forced_backend,
    load_backend,
    try_backend,
)
from nybble.version import __version__

DEFAULT_SHAPE = 1, 4096, 4096


def diagnose(shape: tuple[int, int, int] = DEFAULT_SHAPE) -> dict[str, Any]:
    """Return a JSON-ready report. The installation is sound if its `problems` is empty.

    Its `plans` say how each format is multiplied at `shape`: the batch, and the weight's rows and
    columns.
    """
    devices = _devices()
    report: dict[str, Any] = {
        "versions": _versions(),
        "devices": {str(device): name for device, name in devices.items()},
        "forced_backend": forced_backend(),
        "backends": {},
        "ops": {kernel: {} for kernel in load_backend("reference").kernels},
        "shape": list(shape),
        "plans": {},
        "problems": [],
    }
    for name in BACKEND_NAMES:
        _examine(name, list(devices), report)
    if (forced := forced_backend()) is not None:
        try:
            backend_for(next(iter(OPS)), list(devices)[-1].type)
        except BackendError as error:
            report["problems"].append(f"NYBBLE_BACKEND={forced}: {error}")
    for device in devices:
        report["plans"][str(device)] = {
            name: _product_plan(name, shape, device) for name in FORMATS
        }
    report["ok"] = not report["problems"]
    return report


def _product_plan(name: str, shape: tuple[int, int, int], device: torch.device) -> str:
    """For a layer with the default settings, in float32 on the CPU and 16 bits elsewhere."""
    (batch, rows, columns), dtype = shape, torch.float32 if device.type == "cpu" else torch.float16
    weight = Recipe(name).format().quantize(torch.empty(rows, columns, dtype=dtype, device="meta"))
    x = torch.empty(batch, columns, dtype=dtype, device="meta")
    try:
        with on_device(device):
            plan = linear.plan(x, weight, None, True, device=device)
    except BackendError as error:
        return str(error)
    has_kernel = weight.format.product_kernel(True) != DECODE_AND_MULTIPLY
    return f"{plan.backend}: {plan}" + ("" if has_kernel else " (it has no fast kernel)")


def _examine(name: str, devices: list[torch.device], report: dict[str, Any]) -> None:
    backend = try_backend(name)
    usable = [
        device
        for device in devices
        if isinstance(backend, Backend) and backend.runs_on(device.type)
    ]
    if isinstance(backend, BackendError):
        detail = str(backend)
        if not isinstance(backend, BackendMissing):
            report["problems"].append(f"{name}: {detail}")
    else:
        detail = backend.description + ("" if usable else ", but no device for it")
    report["backends"][name] = {"available": bool(usable), "detail": detail, "losses": {}}
    for statuses in report["ops"].values():
        statuses[name] = "absent" if usable else "unavailable"
    if isinstance(backend, BackendError):
        return
    for device in usable:
        for op, fault in check_backend(name, device, set(backend.kernels)).items():
            if fault is not None:
                report["ops"][op][name] = "wrong"
                report["problems"].append(f"{name} {op} on {device}: {fault}")
            elif report["ops"][op][name] != "wrong":
                report["ops"][op][name] = "ok"
        losses, fault = check_learning(name, device)
        report["backends"][name]["losses"][str(device)] = losses
        if fault is not None:
            report["problems"].append(f"{name} on {device}: {fault}")


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "nybble": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in ("triton", "transformers"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def _devices() -> dict[torch.device, str]:
    threads = f"{torch.get_num_threads()} threads of {os.cpu_count()}"
    devices = {torch.device("cpu"): f"{platform.machine()}, {threads}"}
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        name_of = getattr(torch.get_device_module(accelerator), "get_device_name", None)
        for index in range(torch.accelerator.device_count()):
            device = torch.device(accelerator.type, index)
            devices[device] = name_of(index) if name_of else accelerator.type
    return devices
