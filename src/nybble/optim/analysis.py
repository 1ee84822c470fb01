"""Measuring what 8-bit state would do to Adam's steps."""

import os
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nybble import ops
from nybble.formats.codebooks import create_linear_map
from nybble.formats.state.codecs import BLOCKSIZE, dynamic_map
from nybble.functional.state_codes import decode_state, encode_state
from nybble.optim.base import Group
from nybble.optim.optimizer import Optimizer2State

_METHODS = ("dynamic-blockwise", "dynamic", "linear", "quantile")
_HISTOGRAMS = ("abserrors", "relerrors", "counts")
_SAVE_EVERY = 100  # steps


class AnalysisAdam(Optimizer2State):
    """Float32 Adam that also sums the error that quantized state would give each update.

    A parameter of at least 4096 values gets `abserrors`, `relerrors` and `counts` in its state:
    256 x 256 sums by the two states' codes. `savedir` gets them every 100 steps.
    """

    _PICKLED = (*Optimizer2State._PICKLED, "analysis", "savedir")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        bnb_analysis: str = "dynamic-blockwise",
        savedir: str | os.PathLike[str] | None = None,
    ) -> None:
        if bnb_analysis not in _METHODS:
            raise ValueError(f"bnb_analysis must be one of {_METHODS}, got {bnb_analysis!r}")
        super().__init__("adam", params, lr, betas, eps, weight_decay, amsgrad=amsgrad)
        self.analysis, self.savedir = bnb_analysis, savedir

    def update_step(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        super().update_step(group, p, gindex, pindex)
        if p.numel() < self.args.min_8bit_size:
            return
        state = self.state[p]
        rows, mean = self._round_trip(state["state1"], signed=True)
        columns, square = self._round_trip(state["state2"], signed=False)
        exact = state["state1"] / (state["state2"].sqrt() + group["eps"])
        error = (mean / (square.sqrt() + group["eps"]) - exact).abs()
        samples = error, error / (exact.abs() + 1e-6), torch.ones_like(error)
        for key, values in zip(_HISTOGRAMS, samples, strict=True):
            histogram = state.setdefault(key, error.new_zeros(256, 256))
            histogram += ops.histogram_2d(values, rows.long(), columns.long(), 256, 256)
        if self.savedir is not None and state["step"] % _SAVE_EVERY == 0:
            Path(self.savedir).mkdir(parents=True, exist_ok=True)
            histograms = {key: state[key].cpu() for key in _HISTOGRAMS}
            torch.save(histograms, Path(self.savedir, f"group{gindex}_parameter{pindex}.pt"))

    def _round_trip(self, values: Tensor, *, signed: bool) -> tuple[Tensor, Tensor]:
        """Return the codes, and what they decode to."""
        if self.analysis == "quantile":
            code = ops.estimate_quantiles(values, 1 / 512)
            codes = ops.quantize_unscaled(values, code)
            return codes, ops.dequantize_unscaled(codes, code)
        is_linear = self.analysis == "linear"
        qmap = (create_linear_map if is_linear else dynamic_map)(signed).to(values.device)
        blocksize = BLOCKSIZE if self.analysis == "dynamic-blockwise" else None
        scaling = blocksize or values.abs().amax()
        codes, scales = encode_state(values, qmap, scaling, is_square=not (signed or is_linear))
        return codes, decode_state(codes, scales, qmap, blocksize)
