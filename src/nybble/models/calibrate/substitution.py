"""Running a model in float32 with other values in place of its weights, and changing nothing."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.utils.checkpoint import checkpoint

from nybble.backends import Backend
from nybble.backends.cpu.builds import BFLOAT16_ISAS, active_isa
from nybble.models.calibrate.batches import evaluating
from nybble.models.quantize.selection import kind_of
from nybble.models.quantize.weights import Weights
from nybble.ops.selection import try_backend

Place = tuple[nn.Module, str]  # of a parameter
_HALF_DTYPES = (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def substituted(
    model: nn.Module, weights: Weights, makers: Mapping[Place, Callable[[], Tensor]]
) -> Iterator[None]:
    """Each of the `makers` gives a parameter's values, anew for each call and its backward pass.

    Other large weights are read in the same way, so only one is ever held in float32. A CPU that
    has instructions for bfloat16 multiplies in that.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(through_its_layers(model))
        stack.enter_context(torch.autocast("cpu", enabled=_has_bfloat16(), cache_enabled=False))
        for module in model.modules():
            own = {}
            for name, parameter in module._parameters.items():
                if (module, name) in makers:
                    own[name] = makers[module, name]
                elif type(parameter) is nn.Parameter and kind_of(module, name):
                    own[name] = functools.partial(float_values, weights, module, name)
            large = [name for name in own if kind_of(module, name)]
            stack.enter_context(in_float32(module, weights, but=large))
            if own:
                forward = functools.partial(_recomputed, module, module.forward, own)
                stack.enter_context(replaced(vars(module), "forward", forward))
        yield


def _has_bfloat16() -> bool:
    return isinstance(try_backend("cpu"), Backend) and active_isa() in BFLOAT16_ISAS


def float_values(weights: Weights, module: nn.Module, attribute: str) -> Tensor:
    return widened(weights.read(module, attribute))


def _recomputed(module: nn.Module, forward: Any, makers: Any, *args: Any, **kwargs: Any) -> Any:
    def run(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for name, values in [(name, make()) for name, make in makers.items()]:
                stack.enter_context(replaced(module._parameters, name, values))
            return forward(*(widened(x) if isinstance(x, Tensor) else x for x in args), **kwargs)

    if not torch.is_grad_enabled():
        return run(*args)
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


@contextlib.contextmanager
def through_its_layers(model: nn.Module) -> Iterator[None]:
    """Evaluate, but not by the fused path of PyTorch's encoder, which calls no layer."""
    with evaluating(model), contextlib.ExitStack() as stack:
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


@contextlib.contextmanager
def in_float32(module: nn.Module, weights: Weights, but: Container[str] = ()) -> Iterator[None]:
    """Give a module frozen float32 copies of its own parameters and buffers."""
    with contextlib.ExitStack() as stack:
        for name, parameter in module._parameters.items():
            if type(parameter) is nn.Parameter and name not in but:
                wide = nn.Parameter(float_values(weights, module, name), False)
                stack.enter_context(replaced(module._parameters, name, wide))
        for name, buffer in module._buffers.items():
            if buffer is not None:
                stack.enter_context(replaced(module._buffers, name, widened(buffer)))
        yield


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF_DTYPES else tensor


@contextlib.contextmanager
def replaced(entries: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: entries[key]} if key in entries else None
    entries[key] = value
    try:
        yield
    finally:
        if before is None:
            del entries[key]
        else:
            entries.update(before)
