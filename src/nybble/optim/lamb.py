"""LAMB (You et al., 2019), in the form that bitsandbytes gives it."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.engine.options import BasicOptions, passed_on
from nybble.optim.optimizer import Optimizer2State


class LAMB(Optimizer2State):
    """Adam whose direction is shrunk to at most `max_unorm` times the norm of the parameter."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 1.0,
        **options: Unpack[BasicOptions],
    ) -> None:
        given = passed_on(locals())
        super().__init__("lamb", decoupled_weight_decay=given.pop("adam_w_mode"), **given)


class LAMB8bit(LAMB, bits=8): ...


class LAMB32bit(LAMB, bits=32): ...
