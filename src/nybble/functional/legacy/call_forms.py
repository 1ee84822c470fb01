"""Live functions that also take their older positional orders, told by the arguments' types."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from nybble.functional import blockwise, optimizer

Function = TypeVar("Function", bound=Callable[..., Any])


def _like(live: Function) -> Callable[[Callable[..., Any]], Function]:
    """Lend its signature and docstring, but not its module, where pickle would find `live`."""
    return cast(Any, functools.wraps(live, assigned=("__doc__", "__annotations__")))


def _in_todays_order(
    out: Any = None, blocksize: Any = 4096, nested: Any = False, *, rand: Any = None
) -> dict[str, Any]:
    """The three by position once were `rand, out, blocksize`."""
    if rand is None and (blocksize is None or isinstance(blocksize, Tensor)):
        rand, out = out, blocksize
        blocksize, nested = (4096, nested) if isinstance(nested, bool) else (nested, False)
    elif rand is None and isinstance(out, Tensor) and out.is_floating_point():
        rand, out = out, None  # the rest is given by name, or left out
    return {"out": out, "blocksize": blocksize, "nested": nested, "rand": rand}


@_like(blockwise.quantize_blockwise)
def quantize_blockwise(
    A: Any, code: Any = None, absmax: Any = None, *rest: Any, **named: Any
) -> Any:
    return blockwise.quantize_blockwise(A, code, absmax, **_in_todays_order(*rest, **named))


@_like(optimizer.optimizer_update_8bit_blockwise)
def optimizer_update_8bit_blockwise(*args: Any, **kwargs: Any) -> None:
    # It once had no `beta3` and `alpha`. The eleventh argument is `step` today, and was `qmap1`.
    if isinstance(args[10], Tensor) if len(args) > 10 else len(args) == 10 and "lr" not in kwargs:
        args = (*args[:7], 0.0, 0.0, *args[7:])
    elif len(args) <= 7:
        kwargs = {"beta3": 0.0, "alpha": 0.0} | kwargs
    optimizer.optimizer_update_8bit_blockwise(*args, **kwargs)


@_like(optimizer.optimizer_update_32bit)
def optimizer_update_32bit(*args: Any, **kwargs: Any) -> None:
    # Likewise. The thirteenth argument is `weight_decay` today, and was `unorm_vec`.
    if len(args) > 12 and (args[12] is None or isinstance(args[12], Tensor)):
        args = (*args[:10], 0.0, 0.0, *args[10:])
    optimizer.optimizer_update_32bit(*args, **kwargs)
