"""Which backend runs an op."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Iterator

from nybble.backends import Backend, Planner
from nybble.errors import BackendError

BACKEND_NAMES = ("reference", "cpu", "triton", "sycl")
_FASTEST_FIRST = {"cpu": ("cpu",), "cuda": ("triton",), "xpu": ("sycl", "triton")}

forced = os.environ.get("NYBBLE_BACKEND") or None


@functools.cache
def try_backend(name: str) -> Backend | BackendError:
    """Return the backend, or why it is not available."""
    if name not in BACKEND_NAMES:
        raise BackendError(f"unknown backend {name!r}; choose one of {', '.join(BACKEND_NAMES)}")
    try:
        package = "gpu" if name == "triton" else name
        return importlib.import_module(f"nybble.backends.{package}").load()
    except BackendError as error:
        return error


def load_backend(name: str) -> Backend:
    backend = try_backend(name)
    if isinstance(backend, BackendError):
        raise BackendError(f"the {name} backend is not available: {backend}")
    return backend


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Force every op onto "reference", "cpu", "triton" or "sycl"; None makes it automatic.

    An op that the backend lacks, or cannot run on its tensors' device, then raises. The choice
    holds for the whole process, so that it reaches autograd's threads too.
    """
    global forced
    if name is not None:
        load_backend(name)
    previous, forced = forced, name
    try:
        yield
    finally:
        forced = previous


def forced_backend() -> str | None:
    return forced


def backend_for(kernel: str, device_type: str) -> str:
    """Return the name of the backend that now runs `kernel` on this kind of device."""
    return choose(kernel, device_type)[0]


def choose(kernel: str, device_type: str) -> tuple[str, Planner]:
    """Return the name of the backend for `kernel`, and its planner."""
    name = forced or _fastest(kernel, device_type)
    backend = load_backend(name)
    if not backend.runs_on(device_type):
        raise BackendError(f"the {name} backend was forced, but cannot run {device_type} tensors")
    if kernel not in backend.kernels:
        raise BackendError(f"the {name} backend was forced, but has no {kernel}")
    return name, backend.kernels[kernel]


def _fastest(kernel: str, device_type: str) -> str:
    chosen, failures = "reference", {}
    for name in _FASTEST_FIRST.get(device_type, ()):
        backend = try_backend(name)
        if isinstance(backend, BackendError):
            failures[name] = backend
        elif kernel in backend.kernels and backend.runs_on(device_type):
            chosen = name
            break
    if device_type == "mps":
        _warn_once(chosen, "cpu", "that cannot run on mps; move the model to the CPU")
    for name, error in failures.items():
        _warn_once(chosen, name, str(error))
    return chosen


@functools.cache
def _warn_once(chosen: str, name: str, cause: str) -> None:
    used = "slow reference" if chosen == "reference" else chosen
    message = f"nybble is using its {used} backend in place of the {name} backend: {cause}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
