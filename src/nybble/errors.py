"""Exceptions that callers may want to tell apart."""

import dis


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
    """Whether nybble's code ran into this TypeError or AttributeError, which nothing may hide."""
    is_ours, step = False, error.__traceback__
    while step is not None:
        code, module = step.tb_frame.f_code, step.tb_frame.f_globals.get("__name__", "")
        if not code.co_name.startswith("__getattr"):
            is_meant = dis.opname[code.co_code[step.tb_lasti]] == "RAISE_VARARGS"
            is_ours = module.startswith("nybble.") and not is_meant
        step = step.tb_next
    return is_ours and isinstance(error, TypeError | AttributeError)
