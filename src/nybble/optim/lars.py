"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017)."""

from typing import Any

from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.optim.optimizer import Optimizer1State
from nybble.optim.options import BasicOptions, variant
from nybble.optim.torch_state import to_torch_state_dict


class LARS(Optimizer1State):
    """SGD whose direction is shrunk to at most `max_unorm` times the norm of the parameter.

    See `Optimizer8bit` for shapes and dtypes.
    """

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
        max_unorm: float = 0.02,
        **options: Unpack[BasicOptions],
    ) -> None:
        super().__init__(
            *("lars", params, lr, (momentum, dampening), 0.0, weight_decay),
            *(optim_bits, args, min_8bit_size, max_unorm),
            nesterov=nesterov,
            **options,
        )


@variant(bits=8)
class LARS8bit(LARS): ...


@variant(bits=32)
class LARS32bit(LARS): ...


class PytorchLARS(LARS):
    """`LARS` with float32 state, whose checkpoints have the form of `torch.optim.SGD`'s."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float = 0.02,
    ) -> None:
        super().__init__(
            params, lr, momentum, dampening, weight_decay, nesterov, max_unorm=max_unorm
        )
        self.defaults["max_unorm"] = max_unorm
        for group in self.param_groups:
            group.setdefault("max_unorm", max_unorm)

    def _packed(self, plain: dict[str, Any]) -> dict[str, Any]:
        return to_torch_state_dict(self)
