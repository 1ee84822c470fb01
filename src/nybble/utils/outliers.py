"""Finding the features of a model that hold outliers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nybble.singleton import Singleton

_OUTLIER_MAGNITUDE = 6.0


def find_outlier_dims(
    weight: Tensor,
    reduction_dim: int = 0,
    zscore: float = 4.0,
    topk: int | None = None,
    rdm: bool = False,
) -> Tensor:
    """Return the int64 indices of the features whose spread over `reduction_dim` stands out.

    They are those whose standard deviation has a z-score above `zscore`; or the `topk` with the
    largest; or, with `rdm`, `topk` at random.
    """
    spread = weight.detach().float().std(reduction_dim)
    if rdm:
        if topk is None:
            raise ValueError("rdm needs topk, the number of features to draw")
        return torch.randperm(len(spread), device=weight.device)[:topk]
    if topk is not None:
        return spread.topk(topk).indices
    return ((spread - spread.mean()) / spread.std() > zscore).nonzero()[:, 0]


class OutlierTracer(Singleton):
    """Records the outlier features of the first input that each linear layer of a model gets.

    A feature is one if it reaches a magnitude of 6, or if `find_outlier_dims` names it.
    """

    def __init__(self) -> None:
        self.hooks: list[Any] = []
        self._outliers = WeakIdKeyDictionary()
        self._initialized = False

    def initialize(self, model: torch.nn.Module) -> None:
        """Start tracing `model`, and stop tracing any other."""
        for hook in self.hooks:
            hook.remove()
        layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        self.hooks = [layer.register_forward_pre_hook(outlier_hook) for layer in layers]
        self._outliers.clear()
        self._initialized = True

    def is_initialized(self) -> bool:
        """Return whether `initialize` has been called."""
        return self._initialized

    def get_outliers(self, weight: Tensor) -> Tensor | None:
        """Return the int64 input features for the layer with `weight`; None until it is called."""
        return self._outliers.get(weight)

    def record(self, weight: Tensor, x: Tensor) -> None:
        """Note the outliers of `x` [..., K], if it is the first input to a layer with `weight`."""
        if weight in self._outliers or not x.numel():
            return
        rows = x.detach().reshape(-1, x.shape[-1])
        is_outlier = (rows.abs() >= _OUTLIER_MAGNITUDE).any(dim=0)
        if min(rows.shape) > 1:
            is_outlier[find_outlier_dims(rows)] = True
        self._outliers[weight] = is_outlier.nonzero().view(-1)


def outlier_hook(module: Any, input: Sequence[Tensor]) -> None:
    """The forward pre-hook through which `OutlierTracer` sees a linear layer's input."""
    if input:
        OutlierTracer.get_instance().record(module.weight, input[0])
