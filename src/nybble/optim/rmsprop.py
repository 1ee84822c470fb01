"""RMSprop (Tieleman and Hinton, 2012)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.engine.options import Options, passed_on
from nybble.optim.optimizer import Optimizer1State


class RMSprop(Optimizer1State):
    """As `torch.optim.RMSprop`. `momentum` and `centered` each add a state tensor."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        **options: Unpack[Options],
    ) -> None:
        super().__init__("rmsprop", **passed_on(locals()))


class RMSprop4bit(RMSprop, bits=4): ...


class RMSprop8bit(RMSprop, bits=8): ...


class RMSprop32bit(RMSprop, bits=32): ...
