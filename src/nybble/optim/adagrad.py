"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.optimizer import Optimizer1State
from nybble.optim.options import Options, variant


class Adagrad(Optimizer1State):
    """As `torch.optim.Adagrad`.

    See `Optimizer8bit` for shapes and dtypes.
    """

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
        super().__init__(
            *("adagrad", params, lr, (0.0, 0.0), eps, weight_decay),
            *(optim_bits, args, min_8bit_size),
            lr_decay=lr_decay,
            initial_accumulator_value=initial_accumulator_value,
            **options,
        )


@variant(bits=8, optim_bits=8)
class Adagrad8bit(Adagrad): ...


@variant(bits=32, optim_bits=32)
class Adagrad32bit(Adagrad): ...
