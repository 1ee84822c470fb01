"""Kernels that this installation cannot build. Others do their work, more slowly."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from triton import TritonError

unusable: set[str] = set()


def give_up(kernel: str, error: Exception) -> None:
    unusable.add(kernel)
    message = f"nybble cannot build its {kernel} kernel, and is using a slower one: {error}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def try_gluon(kernel: str, run: Callable[..., None], *arguments: Any) -> bool:
    """Return whether `run` worked. Gluon is experimental, and changes between Triton's releases."""
    try:
        run(*arguments)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (ImportError, AttributeError, TypeError, RuntimeError, TritonError) as error:
        give_up(kernel, error)
        return False
    return True
