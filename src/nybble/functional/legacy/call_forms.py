"""Older positional orders, told from today's by the types of the arguments."""

from typing import Any

from torch import Tensor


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
