"""Adam (Kingma and Ba, 2014)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.optimizer import Optimizer2State
from nybble.optim.options import Options, variant


class Adam(Optimizer2State):
    """As in bitsandbytes, weight decay is AdamW's, unless `decoupled_weight_decay` is off.

    See `Optimizer8bit` for shapes and dtypes.
    """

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
        super().__init__(
            *("adam", params, lr, betas, eps, weight_decay, optim_bits, args, min_8bit_size),
            is_paged=is_paged,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )


@variant(bits=8, optim_bits=32)
class Adam8bit(Adam): ...


@variant(bits=32, optim_bits=32)
class Adam32bit(Adam): ...


@variant(paged=True, is_paged=False)
class PagedAdam(Adam): ...


@variant(bits=8, paged=True, optim_bits=32, is_paged=False)
class PagedAdam8bit(Adam8bit): ...


@variant(bits=32, paged=True, optim_bits=32, is_paged=False)
class PagedAdam32bit(Adam32bit): ...
