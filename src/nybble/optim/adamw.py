"""AdamW (Loshchilov and Hutter, 2017)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.optimizer import Optimizer2State
from nybble.optim.options import Options, variant


class AdamW(Optimizer2State):
    """Adam with weight decay that bypasses the averages.

    See `Optimizer8bit` for shapes and dtypes.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            *("adam", params, lr, betas, eps, weight_decay, optim_bits, args, min_8bit_size),
            is_paged=is_paged,
            amsgrad=amsgrad,
            **options,
        )


@variant(bits=8, optim_bits=32)
class AdamW8bit(AdamW): ...


@variant(bits=32, optim_bits=32)
class AdamW32bit(AdamW): ...


@variant(paged=True)
class PagedAdamW(AdamW): ...


@variant(bits=8, paged=True, optim_bits=32)
class PagedAdamW8bit(AdamW8bit): ...


@variant(bits=32, paged=True, optim_bits=32)
class PagedAdamW32bit(AdamW32bit): ...
