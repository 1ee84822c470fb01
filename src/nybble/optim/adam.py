"""Adam (Kingma and Ba, 2014)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.engine.options import Options, passed_on
from nybble.optim.optimizer import Optimizer2State


class AdamBase(Optimizer2State):
    """What `Adam` and `AdamW` share. Neither is a kind of the other."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__("adam", **passed_on(locals()))


class Adam(AdamBase):
    """As in bitsandbytes, weight decay is AdamW's, unless `decoupled_weight_decay` is off."""


class Adam4bit(Adam, bits=4, defaults={"optim_bits": 32}): ...


class Adam8bit(Adam, bits=8, defaults={"optim_bits": 32}): ...


class Adam32bit(Adam, bits=32, defaults={"optim_bits": 32}): ...


class PagedAdam(Adam, paged=True, defaults={"is_paged": False}): ...


class PagedAdam8bit(
    Adam8bit, bits=8, paged=True, defaults={"optim_bits": 32, "is_paged": False}
): ...


class PagedAdam32bit(
    Adam32bit, bits=32, paged=True, defaults={"optim_bits": 32, "is_paged": False}
): ...
