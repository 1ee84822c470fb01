"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017)."""

from typing import Any

from torch.optim.optimizer import ParamsT

from nybble.optim.optimizer import to_torch_state_dict
from nybble.optim.sgd import MomentumBase


class LARS(MomentumBase, defaults={"max_unorm": 0.02}):
    """SGD whose direction is shrunk to at most `max_unorm` times the norm of the parameter."""

    optimizer_name = "lars"


class LARS8bit(LARS, bits=8): ...


class LARS32bit(LARS, bits=32): ...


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
