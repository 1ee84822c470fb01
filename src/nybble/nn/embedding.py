"""Float embeddings that 8-bit optimizers train well.

A few rows get most of an embedding's gradient, which is what 8-bit state holds worst. So these
ask nybble's optimizers for 32-bit state.
"""

from typing import Any

import torch
from torch import Tensor

from nybble.optim.engine.overrides import GlobalOptimManager


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` with Xavier's initialization and 32-bit optimizer state.

    Integer indices of any shape give [..., embedding_dim] in the dtype of the weight.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
    ) -> None:
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            _weight,
            _freeze,
            device,
            dtype,
        )
        self._ask_for_32_bits()

    def _ask_for_32_bits(self) -> None:
        manager = GlobalOptimManager.get_instance()
        manager.register_module_override(self, "weight", {"optim_bits": 32})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ask_for_32_bits()

    def reset_parameters(self) -> None:
        """Draw the weight from Xavier's uniform distribution."""
        torch.nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class StableEmbedding(Embedding):
    """`Embedding`, followed by the layer norm `norm`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.norm = torch.nn.LayerNorm(self.embedding_dim, device=self.weight.device)

    __init__.__wrapped__ = Embedding.__init__  # type: ignore[attr-defined]  # for its signature

    def forward(self, input: Tensor) -> Tensor:
        rows, norm = super().forward(input), self.norm
        # In float32 at least, whatever the weights have been cast to.
        dtype = torch.promote_types(rows.dtype, torch.float32)
        weights = norm.weight.to(dtype), norm.bias.to(dtype)
        normalize = torch.nn.functional.layer_norm
        return normalize(rows.to(dtype), norm.normalized_shape, *weights, norm.eps).to(rows.dtype)
