"""A capturable step as one op, which `torch.compile` puts in its graph without looking inside.

The op's arguments are all that a graph may compute: parameters, gradients, learning rates and the
scaler's tensors. It finds the optimizer by a handle, so the state and the other settings may change
without a new compilation.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.ops.op import LIBRARY
from nybble.optim.engine.job import Scaling


class Operands(NamedTuple):
    places: list[tuple[int, int]]  # of each parameter: its group, and its index there
    params: list[Tensor]
    grads: list[Tensor]
    rates: list[Tensor]  # of each group
    scaling: Scaling


_updates: dict[str, "weakref.WeakMethod[Callable[[Operands], None]]"] = {}
_numbers = itertools.count()


def register(update: Callable[[Operands], None]) -> str:
    """Return the handle of an optimizer's method, without keeping the optimizer alive."""
    handle, updates = f"optimizer {next(_numbers)}", _updates
    updates[handle] = weakref.WeakMethod(update, lambda _: updates.pop(handle))
    return handle


def add_step(handle: str, groups: list[dict[str, Any]], scaling: Scaling) -> None:
    """The compiler traces this."""
    gindices, pindices, params = [], [], []
    for gindex, group in enumerate(groups):
        for pindex, param in enumerate(group["params"]):
            if param.grad is not None:
                gindices.append(gindex)
                pindices.append(pindex)
                params.append(param)
    if params:
        grads, rates = [param.grad for param in params], [_rate(group["lr"]) for group in groups]
        with torch.no_grad():
            _STEP(handle, gindices, pindices, params, grads, rates, *scaling)


def _rate(lr: float | Tensor) -> Tensor:
    # As a factor, a number that changes becomes an input of the graph.
    return lr if isinstance(lr, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * lr


def _run_step(
    handle: str,
    gindices: list[int],
    pindices: list[int],
    params: list[Tensor],
    grads: list[Tensor],
    rates: list[Tensor],
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    update = _updates[handle]()
    assert update is not None
    places = list(zip(gindices, pindices, strict=True))
    update(Operands(places, params, grads, rates, Scaling(grad_scale, found_inf)))


# The compiler's own CUDA graphs would not know of the state, which loading replaces.
LIBRARY.define(
    "capturable_step" + torch.library.infer_schema(_run_step, mutates_args=["params"]),
    tags=[torch.Tag.cudagraph_unsafe],
)
LIBRARY.impl("capturable_step", _run_step, "CompositeExplicitAutograd")
torch.library.register_fake("nybble::capturable_step", lambda *_: None, lib=LIBRARY)
_STEP = torch.ops.nybble.capturable_step.default
