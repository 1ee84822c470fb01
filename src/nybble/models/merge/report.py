"""What merging an adapter did."""

import dataclasses

import torch

from nybble.models.quantize.report import QuantizationReport

_ENOUGH = 0.9


@dataclasses.dataclass(frozen=True)
class MergeReport:
    """`survived` is the share of the adapter's effect that is kept; None if it has no effect.

    For a model that gives logits, `kl_base` and `kl_merged` are the divergences from the model
    with its adapter of the model without it and of the merged one, in nats a prediction.
    """

    layers: int
    dtype: torch.dtype
    measured_on: str
    survived: float | None
    kl_base: float | None
    kl_merged: float | None
    quantization: QuantizationReport | None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        into = self.quantization.quant if self.quantization else str(self.dtype)
        lines = [f"merged {self.layers} layers into {into.removeprefix('torch.')}", *self.notes]
        if self.quantization is not None:
            lines.append(str(self.quantization))
        if self.survived is None:
            lines.append(f"the adapter has no effect on {self.measured_on}")
            return "\n".join(lines)
        lines.append(f"{self.survived:.0%} of the adapter's effect survived, on {self.measured_on}")
        is_drowned = False
        if self.kl_base is not None and self.kl_merged is not None:
            lines.append(
                f"KL from the model with its adapter: {self.kl_merged:.3g} merged, "
                f"{self.kl_base:.3g} without the adapter"
            )
            if is_drowned := self.kl_merged > self.kl_base:
                lines.append("rounding changed the model more than the adapter does")
        if self.survived < _ENOUGH or is_drowned:
            lines.append(self._advice())
        return "\n".join(lines)

    def _advice(self) -> str:
        if self.quantization is None:
            return "to keep more of it, merge with --dtype float32"
        return (
            "to keep more of it, give the text that it was trained on as --calibration, with the "
            "method gptq; to keep all of it, leave out --quant, or run the adapter unmerged"
        )
