"""Stochastic gradient descent."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.optimizer import Optimizer1State
from nybble.optim.options import Options, variant


class SGD(Optimizer1State):
    """As `torch.optim.SGD`. Without momentum it keeps no state.

    See `Optimizer8bit` for shapes and dtypes.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            *("momentum", params, lr, (momentum, dampening), 0.0, weight_decay),
            *(optim_bits, args, min_8bit_size),
            nesterov=nesterov,
            **options,
        )


@variant(bits=8)
class SGD8bit(SGD): ...


@variant(bits=32)
class SGD32bit(SGD): ...
