"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.engine.options import Options, passed_on
from nybble.optim.optimizer import Optimizer1State


class Adagrad(Optimizer1State):
    """As `torch.optim.Adagrad`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        **options: Unpack[Options],
    ) -> None:
        super().__init__("adagrad", betas=(0.0, 0.0), **passed_on(locals()))


class Adagrad8bit(Adagrad, bits=8, defaults={"optim_bits": 8}): ...


class Adagrad32bit(Adagrad, bits=32, defaults={"optim_bits": 32}): ...
