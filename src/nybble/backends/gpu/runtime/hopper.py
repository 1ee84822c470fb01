"""Device functions that deal with Hopper's asynchrony. Elsewhere they do nothing."""

from typing import Any

import triton
import triton.language as tl

from nybble.backends.gpu.runtime.target import Target


def early_launch(target: Target) -> dict[str, Any]:
    """Return the settings that let a kernel start before the previous one ends.

    Such a kernel must call `wait_for_previous_kernel` before it touches what that one may use.
    """
    return {"OVERLAP": True, "launch_pdl": True} if target.is_hopper else {"OVERLAP": False}


@triton.jit
def wait_for(sums: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Return the float32 result of a product whose operand is in registers, once it is complete.

    Triton lets Hopper's asynchronous product run on into the next turn of a loop, where the
    assembler reuses the operand registers that it is still reading: a silent, occasional error.
    Any use of the result, even this empty one, makes Triton wait first.
    """
    if PTX:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, False, 1)
    return sums


@triton.jit
def let_next_kernel_start(OVERLAP: tl.constexpr) -> None:
    """The next kernel, if launched early, need not wait for this one to end."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Triton's own `gdc_wait` keeps version 3.9 from pipelining a loop that holds it."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
