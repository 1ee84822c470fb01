"""Lion (Chen et al., 2023)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.engine.options import Options, passed_on
from nybble.optim.optimizer import Optimizer1State


class Lion(Optimizer1State):
    """Steps by the sign of a blend of momentum and gradient. Weight decay is decoupled."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__("lion", eps=0.0, **passed_on(locals()))


class Lion4bit(Lion, bits=4): ...


class Lion8bit(Lion, bits=8): ...


class Lion32bit(Lion, bits=32): ...


class PagedLion(Lion, paged=True): ...


class PagedLion8bit(Lion8bit, bits=8, paged=True): ...


class PagedLion32bit(Lion32bit, bits=32, paged=True): ...
