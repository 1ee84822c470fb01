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
    """`LARS` with float32 state, which it keeps and saves as `torch.optim.SGD` does."""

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

    def _update_all(self) -> None:
        self._take_buffers()
        try:
            super()._update_all()
        finally:
            self._show_buffers()

    def _show_buffers(self) -> None:
        for state in self.state.values():
            if "state1" in state and state.get("momentum_buffer") is None:
                state["momentum_buffer"] = state["state1"]

    def _take_buffers(self) -> None:
        """The engine reads `state1`, but a program may have replaced or cleared its other name."""
        for state in self.state.values():
            if (buffer := state.get("momentum_buffer")) is None:
                if state.pop("state1", None) is not None:
                    state["step"] = 0
            elif buffer is not state.get("state1"):
                state["state1"] = state["momentum_buffer"] = buffer.float()
                state["step"] = state.get("step") or 1

    def _packed(self, plain: dict[str, Any]) -> dict[str, Any]:
        self._take_buffers()
        return to_torch_state_dict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._show_buffers()
