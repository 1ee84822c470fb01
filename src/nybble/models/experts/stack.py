"""A packed stack of experts, as the parametrization of a module's fused weight."""

from typing import Any

import torch
from torch import Tensor, nn

from nybble.formats.weight import PackedWeight
from nybble.internals.pytorch import HAS_LAZY_TENSORS
from nybble.nn.experts import QuantizedExperts
from nybble.nn.parametrize import Decoder

# A checkpoint has this entry beside the codes of a stack that is `transposed`.
TRANSPOSED = "transposed"


def swapped(shape: tuple[int, ...]) -> torch.Size:
    return torch.Size((*shape[:-2], *reversed(shape[-2:])))


class Stack(Decoder):
    """If `transposed`, the codes are [experts, out, in] and the module's weight [experts, in, out].

    The fast kernels and the calibration need blocks that run along the inputs.
    """

    # While an adapter is active: pairs of stacks, whose products are added to the weight.
    updates: tuple[tuple[Tensor, Tensor], ...] = ()

    def __init__(
        self,
        state: PackedWeight,
        dtype: torch.dtype,
        transposed: bool = False,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(state, dtype, lazy=True)
        self.transposed, self.compute_dtype = transposed, compute_dtype

    def __setstate__(self, held: dict[str, Any]) -> None:
        from nybble.models.experts.installing import enable  # which imports this module

        enable()
        super().__setstate__(held)

    def values(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        values = super().values(codes, dtype)
        return values.mT.contiguous() if self.transposed else values

    def forward(self, quantized_param: Tensor) -> Tensor:
        if HAS_LAZY_TENSORS and not self.updates:
            return QuantizedExperts(self.packed(quantized_param), self.dtype, self.transposed)
        values = self.values(quantized_param, self.dtype)
        for left, right in self.updates:  # for a module that multiplies in a way of its own
            values = values + (left @ right).to(values.dtype)
        return values

    def save_scales(self, key: str, state_dict: dict[str, Any]) -> None:
        super().save_scales(key, state_dict)
        if self.transposed:
            state_dict[f"{key}.{TRANSPOSED}"] = torch.ones((), dtype=torch.uint8, device="cpu")

    def load(self, key: str, stored: Tensor, state_dict: dict[str, Any], old: Tensor) -> Tensor:
        """Codes are taken the way round that the checkpoint has them."""
        transposed = state_dict.pop(f"{key}.{TRANSPOSED}", None) is not None
        if stored.is_floating_point() and stored.dim() == 3:
            stored, transposed = stored.mT if self.transposed else stored, self.transposed
        shape = self.state.shape if transposed == self.transposed else swapped(self.state.shape)
        reader = Decoder(self.state._replace(shape=shape), self.dtype, lazy=True)
        codes = reader.load(key, stored, state_dict, old)
        self.state, self.transposed = reader.state, transposed
        if codes.shape != old.shape:
            old.data = old.new_empty(codes.shape)
        return codes


def stacks_of(module: nn.Module) -> dict[str, tuple[Stack, Tensor]]:
    """Return the packed stacks that `module` itself holds, with their codes, by name."""
    held: Any = module._modules.get("parametrizations") or {}
    return {name: (x[0], x.original) for name, x in held.items() if isinstance(x[0], Stack)}
