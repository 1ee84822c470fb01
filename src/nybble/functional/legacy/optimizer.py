"""8-bit optimizer state with one scale a tensor, and percentile clipping."""

import torch
from torch import Tensor

from nybble.formats.scales import check_sized
from nybble.formats.state.codecs import PER_TENSOR
from nybble.formats.state.slots import HISTORY_LENGTH
from nybble.functional.optimizer import update_one
from nybble.functional.update_passes import clip_level
from nybble.ops.checks import check_float, check_same_device


def optimizer_update_8bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    max1: Tensor,
    max2: Tensor | None,
    new_max1: Tensor,
    new_max2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float | Tensor = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
) -> None:
    """Like `optimizer_update_32bit`, for uint8 state with the scales `max1` and `max2`.

    The new scales go to `new_max1` and `new_max2`; swap them with the old before the next step.
    """
    config = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    config["max_unorm"] = max_unorm
    state = {"state1": state1, "state2": state2, "qmap1": qmap1, "qmap2": qmap2}
    state |= {"max1": max1, "max2": max2, "new_max1": new_max1, "new_max2": new_max2}
    update_one(optimizer_name, config, PER_TENSOR, g, p, state, step, gnorm_scale, unorm_vec)


@torch.no_grad()
def percentile_clipping(
    grad: Tensor, gnorm_vec: Tensor, step: int, percentile: int = 5
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient's norm, the norm to clip it at, and the factor that does so.

    They are float32 scalars. `gnorm_vec`, float32 [100], holds the last squared norms, and is
    updated; step 1 fills all of it.
    """
    check_float("grad", grad.dtype)
    check_sized("gnorm_vec", gnorm_vec, torch.float32, HISTORY_LENGTH, "one for each past step")
    check_same_device(grad=grad, gnorm_vec=gnorm_vec)
    if not isinstance(percentile, int) or not 0 <= percentile < HISTORY_LENGTH:
        raise ValueError(f"percentile must be an integer from 0 to 99, got {percentile!r}")
    squares = torch.linalg.vector_norm(grad, dtype=torch.float32).square()
    level = clip_level(gnorm_vec.view(-1), squares, step, percentile)
    norm = squares.sqrt()
    return norm, level, torch.where(norm > level, level / norm, 1.0)
