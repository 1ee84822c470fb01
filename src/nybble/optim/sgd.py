"""Stochastic gradient descent."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.engine.options import Options, passed_on
from nybble.optim.optimizer import Optimizer1State


class MomentumBase(Optimizer1State):
    """What `SGD` and `LARS` share. Each gives its `optimizer_name`."""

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
        super().__init__(self.optimizer_name, eps=0.0, **passed_on(locals()))


class SGD(MomentumBase):
    """As `torch.optim.SGD`. Without momentum it keeps no state."""

    optimizer_name = "momentum"


class SGD4bit(SGD, bits=4): ...


class SGD8bit(SGD, bits=8): ...


class SGD32bit(SGD, bits=32): ...
