"""AdEMAMix (Pagliardini, Ablin and Grangier, 2024)."""

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.engine.options import Options, passed_on
from nybble.optim.optimizer import Optimizer2State


class AdEMAMix(Optimizer2State):
    """AdamW with a second, slow mean of weight `alpha`.

    `t_alpha` and `t_beta3` are the steps over which that weight and the slow mean's beta warm up.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__("ademamix", **passed_on(locals()))


class AdEMAMix8bit(AdEMAMix, bits=8): ...


class AdEMAMix32bit(AdEMAMix, bits=32): ...


class PagedAdEMAMix(AdEMAMix, paged=True): ...


class PagedAdEMAMix8bit(AdEMAMix8bit, bits=8, paged=True): ...


class PagedAdEMAMix32bit(AdEMAMix32bit, bits=32, paged=True): ...
