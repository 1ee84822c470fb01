"""The kernels that `nybble tune` has found to be the fastest on this GPU."""

import contextlib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import triton

from nybble.backends import nvidia
from nybble.version import __version__

BATCHES = (8, 16, 32, 64, 128, 256, 512, 1024)  # a choice holds for the batches up to each
USUAL = "usual"  # names no kernel, so that the usual order holds
_LARGE = 1 << 25  # weights

_trial: str | None = None


def key_of(family: str, batch: int, rows: int, columns: int) -> str:
    most = next((most for most in BATCHES if batch <= most), "more")
    return f"{family}, {'large' if rows * columns >= _LARGE else 'small'} weight, batch {most}"


def chosen(device: torch.device, dtype: torch.dtype, family: str, *sizes: int) -> str | None:
    """Return the name of the kernel to try first, if there is one. `sizes` are as for `key_of`."""
    if _trial or dtype.itemsize != 2 or device.type != "cuda":
        return _trial
    return _stored(device).get(key_of(family, *sizes))


@contextlib.contextmanager
def trying(name: str) -> Iterator[None]:
    """Let new plans take this kernel wherever it can run."""
    global _trial
    _trial = name
    try:
        yield
    finally:
        _trial = None


def path_for(device: torch.device) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    name = f"{torch.cuda.get_device_name(device)} sm_{nvidia.capability(device)}"
    folder = Path(os.environ.get("NYBBLE_CACHE") or caches / "nybble")
    return folder / (re.sub(r"\W+", "-", name) + ".json")


def _versions() -> dict[str, str]:
    return {"nybble": __version__, "torch": torch.__version__, "triton": triton.__version__}


def store(device: torch.device, choices: dict[str, str]) -> Path:
    (path := path_for(device)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"versions": _versions(), "choices": choices}, indent=1))
    _stored.cache_clear()
    return path


@functools.cache
def _stored(device: torch.device) -> dict[str, str]:
    try:
        held = json.loads((path := path_for(device)).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError):
        held = None
    match held:
        case {"versions": versions, "choices": dict(choices)} if versions == _versions():
            if all(isinstance(name, str) for name in choices.values()):
                return choices
            fault = "is damaged"
        case {"versions": _, "choices": dict()}:
            fault = "was measured with other versions of nybble, PyTorch or Triton"
        case _:
            fault = "is damaged"
    message = f"nybble ignores {path}, which {fault}; run `nybble tune` again, or delete it"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return {}
