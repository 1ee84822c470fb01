"""Steps in the backward pass: each gradient is applied as it arrives, and then freed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nybble.internals.pytorch import LazyTensor, after_backward
from nybble.ops.checks import check_dense_gradient
from nybble.optim.engine.sharding import sharding_of

Place = tuple[int, int]  # a parameter's group, and its index there

# Gradients wait until they hold this much, so that small ones share a launch.
BUCKET_BYTES = 32 << 20

_CLIPPING = (
    "the gradients cannot be clipped by their global norm: with step_in_backward=True they have "
    "been applied by the time that it is known. Turn clipping off (in Trainer, max_grad_norm=0); "
    "percentile_clipping and max_unorm limit each tensor instead"
)
_FREED = (
    "step_in_backward=True has applied this gradient and freed it. So gradients cannot be "
    "accumulated over several backward passes (call step() after each, and raise the batch size "
    "or the betas), unscaled by a GradScaler (use bfloat16), or averaged by "
    "DistributedDataParallel (use fully_shard)"
)


class FreedGradient(LazyTensor):
    """Stands in `grad` until `step`, so that what needs the gradient fails, and is not passed over.

    It has no memory, but knows its norm, which training loops log.
    """

    known_norm: Tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FreedGradient(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *rest = args
        if func is torch.ops.aten.linalg_vector_norm.default and rest in ([], [2]):
            return first.known_norm.clone()
        if func is torch.ops.aten.mul_.Tensor and isinstance(first, cls):
            # A norm that is not finite gives a factor of NaN even where there is no limit.
            if rest[0] < 1 or rest[0] > 1:
                raise RuntimeError(_CLIPPING)
            return first
        raise RuntimeError(_FREED)


# A parameter has one hook: that of the last optimizer that was given it.
_hooks = WeakIdKeyDictionary()


class BackwardSteps:
    """Calls `update` on the places of parameters whose gradients are complete."""

    def __init__(self, update: Callable[[list[Place]], None]) -> None:
        self._update = weakref.WeakMethod(update)  # hooks must end with the optimizer
        self._places: dict[int, Place] = {}
        self._params: list[Tensor] = []  # which keeps their ids from being reused
        self._waiting: dict[int, Tensor] = {}
        self._waiting_bytes = 0

    def watch(self, groups: list[dict[str, Any]]) -> None:
        places = {
            id(param): (gindex, pindex)
            for gindex, group in enumerate(groups)
            for pindex, param in enumerate(group["params"])
            if param.requires_grad
        }
        params = [groups[gindex]["params"][pindex] for gindex, pindex in places.values()]
        owner = weakref.ref(self)

        def hook(param: Tensor) -> None:
            if (steps := owner()) is not None:
                steps._arrive(param)

        for param in params:
            if id(param) not in self._places:
                if param in _hooks:
                    _hooks[param].remove()
                _hooks[param] = param.register_post_accumulate_grad_hook(hook)
        self._places, self._params = places, params

    def end_step(self) -> None:
        """Let the next backward pass begin. What an error has left waiting keeps its gradient."""
        self._waiting, self._waiting_bytes = {}, 0
        for param in self._params:
            if isinstance(param.grad, FreedGradient):
                param.grad = None

    def _arrive(self, param: Tensor) -> None:
        if param.grad is None or id(param) not in self._places:
            return
        check_dense_gradient(param.grad)
        if param.grad.requires_grad:
            raise RuntimeError("step_in_backward=True cannot go with backward(create_graph=True)")
        self._waiting[id(param)] = param
        self._waiting_bytes += param.grad.nbytes
        # FSDP calls this on the stream of its reduction, and the step must follow on that.
        if self._waiting_bytes >= BUCKET_BYTES or sharding_of(param) is not None:
            self._flush()
        else:
            after_backward(self._flush)

    @torch.no_grad()
    def _flush(self) -> None:
        params = [param for param in self._waiting.values() if param.grad is not None]
        self._waiting, self._waiting_bytes = {}, 0
        if not params or (update := self._update()) is None:
            return
        update([self._places[id(param)] for param in params])
        for param in params:
            assert param.grad is not None
            freed = FreedGradient(param.shape, param.grad.dtype, param.device)
            freed.known_norm = torch.linalg.vector_norm(param.grad)
            param.grad = freed
