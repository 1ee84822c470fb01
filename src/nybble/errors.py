"""Exceptions that callers may want to tell apart."""

import traceback


class DtypeError(TypeError, ValueError):
    """A tensor has the wrong dtype. Also a ValueError, which bitsandbytes raises for this."""


class OutOfRange(IndexError, ValueError):
    """A tensor of indices points outside the tensor that it is for."""


class SparseGradient(ValueError, RuntimeError):
    """An optimizer got a sparse gradient. Also a RuntimeError, which PyTorch raises for this."""


class BackendError(RuntimeError):
    """A backend is missing, lacks an op, or cannot run on the tensors' device."""


class BackendMissing(BackendError):
    """A backend was not built or installed, as opposed to being broken."""


class BuildError(BackendError):
    """A kernel cannot be compiled or loaded with the tools that are installed."""


class ModelError(RuntimeError):
    """A model cannot be found, loaded or run as asked."""


def is_our_mistake(error: Exception) -> bool:
    """Whether this is a TypeError or AttributeError of nybble's code, which nothing may hide."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    *_, last = (frame for frame in frames if not frame.f_code.co_name.startswith("__getattr"))
    is_ours = last.f_globals.get("__name__", "").startswith("nybble.")
    return is_ours and type(error) in (TypeError, AttributeError)
