"""Fused experts in a program that asks for bitsandbytes, which would leave them in floats."""

import functools
import os
import warnings
from typing import Any

from nybble.internals.imports import after_import
from nybble.models.quantize.report import float_experts_notice
from nybble.models.quantize.selection import float_expert_bytes

OPTION = "NYBBLE_EXPERTS"  # in the environment, so that the processes of a launcher have it too


def watch_loading() -> None:
    after_import("transformers.quantizers.base", _around_preprocessing)


def _around_preprocessing(base: Any) -> None:
    preprocess = base.HfQuantizer.preprocess_model

    @functools.wraps(preprocess)
    def preprocess_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        preprocess(self, model, *args, **kwargs)
        if self.quantization_config.quant_method == "bitsandbytes" and float_expert_bytes(model):
            _pack_or_warn(model, self)

    base.HfQuantizer.preprocess_model = preprocess_model


def _pack_or_warn(model: Any, quantizer: Any) -> None:
    from nybble.models.hub.quantizer import experts_of, pack_experts_too

    if not (experts := experts_of(model, quantizer)):
        return
    if os.environ.get(OPTION) == "1":
        pack_experts_too(model, quantizer, experts)
        return
    cure = "use `nybble run --experts` or nybble.compat.install(experts=True)"
    size = sum(target.weight.nbytes for target in experts)
    warnings.warn(f"nybble: {float_experts_notice(size, cure)}", stacklevel=1)
