"""Older positional orders, told from today's by the types of the arguments."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def split_off_rand(fourth: Any, fifth: Any, sixth: Any) -> tuple[Any, Any, Any, Any]:
    """Return `rand, out, blocksize, nested` from the last arguments of `quantize_blockwise`.

    Today they are `out, blocksize, nested`. They once were `rand, out, blocksize`.
    """
    if not (isinstance(fourth, Tensor) and fourth.is_floating_point()) and not (
        fifth is None or isinstance(fifth, Tensor)
    ):
        return None, fourth, fifth, sixth
    if isinstance(fifth, int):  # `rand` by position, and the rest by name or left out
        return fourth, None, fifth, sixth
    return (
        (fourth, fifth, 4096, sixth) if isinstance(sixth, bool) else (fourth, fifth, sixth, False)
    )


def blockwise_with_two_betas(function: Function) -> Function:
    """Also take the form of `optimizer_update_8bit_blockwise` that had no `beta3` and `alpha`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # The eleventh argument is `step` today, and was `qmap1`.
        if (
            isinstance(args[10], Tensor)
            if len(args) > 10
            else len(args) == 10 and "lr" not in kwargs
        ):
            args = (*args[:7], 0.0, 0.0, *args[7:])
        elif len(args) <= 7:
            kwargs = {"beta3": 0.0, "alpha": 0.0} | kwargs
        return function(*args, **kwargs)

    return cast(Function, wrapper)


def float_with_two_betas(function: Function) -> Function:
    """The same for `optimizer_update_32bit`, if the call goes as far as `unorm_vec` by position."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # The thirteenth argument is `weight_decay` today.
        if len(args) > 12 and (args[12] is None or isinstance(args[12], Tensor)):
            args = (*args[:10], 0.0, 0.0, *args[10:])
        return function(*args, **kwargs)

    return cast(Function, wrapper)
