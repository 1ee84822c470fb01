"""Storing any parameter of any module in any format, decoded each time it is read.

This suits weights that no quantized layer can stand in for, such as those of convolutions and
fused experts. A checkpoint has the codes under the parameter's name, and the rest under `name.*`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.types import Device

from nybble import ops
from nybble.formats.four_bit import DEFAULT_BLOCKSIZE, check_quant_type
from nybble.formats.quant_state import QuantState, moved
from nybble.formats.untrusted import stored_tensor
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.four_bit import BY_QUANT_TYPE, FP4, state_of, with_state
from nybble.formats.weights.int8 import Int8
from nybble.internals.pytorch import HAS_LAZY_TENSORS
from nybble.nn.experts import QuantizedExperts
from nybble.nn.quantized_layer import check_stored_bias, probe, read_weight

__all__ = [
    "Bnb4bitParametrization",
    "replace_parameter_4bit",
    "replace_parameter_4bit_prequantized",
]


class Decoder(nn.Module):
    """Decodes into the dtype that the module was last cast to. `state` is the weight but for its
    codes. If `lazy`, it is a stack of experts, which is decoded no more than it must be.
    """

    def __init__(self, state: PackedWeight, dtype: torch.dtype, lazy: bool = False) -> None:
        super().__init__()
        self.state, self.dtype, self.lazy = state.with_codes(None), dtype, lazy

    def packed(self, codes: Tensor) -> PackedWeight:
        """Return the weight that `codes` stand for."""
        return self.state.with_codes(codes)

    def values(self, codes: Tensor, dtype: torch.dtype) -> Tensor:
        return ops.dequantize(self.packed(codes), dtype)

    def forward(self, quantized_param: Tensor) -> Tensor:
        decode = QuantizedExperts if self.lazy and HAS_LAZY_TENSORS else ops.dequantize
        return decode(self.packed(quantized_param), self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        sample = probe(fn, self.dtype, self.state.tensors[1].device)
        self.state, self.dtype = self.state.map(lambda x: moved(x, sample.device)), sample.dtype
        return self

    def save_scales(self, key: str, state_dict: dict[str, Any]) -> None:
        """Put what decodes the codes under `key` beside them in `state_dict`."""
        state_dict.update(self.state.format.save(self.state, key, in_layer=False))

    def load(self, key: str, stored: Tensor, state_dict: dict[str, Any], old: Tensor) -> Tensor:
        """Take the scales of `stored` out of `state_dict`, and return codes to replace `old`."""
        format, shape = self.state.format, self.packed(old).shape
        entries = format.pop_entries(state_dict, key, in_layer=False)
        if (weight := read_weight(format, stored, entries, shape, old.device)) is None:
            matrix = as_matrix(stored.to(old.device), is_stack=self.lazy)
            weight = format.reshape(format.quantize(matrix, key), shape)
        self.state = weight.with_codes(None)
        return weight.codes


def as_matrix(values: Tensor, is_stack: bool) -> Tensor:
    """Return a row for each output, so that a format with row scales gives each its own."""
    if values.dim() < 2:
        return values.reshape(1, -1)
    return values.flatten(0, -2) if is_stack else values.flatten(1)


class Bnb4bitParametrization(Decoder):
    """Decodes packed codes under `quant_state`."""

    def __init__(self, quant_state: QuantState, lazy: bool = False) -> None:
        nn.Module.__init__(self)
        self.quant_state, self.lazy = quant_state, lazy
        self.dtype = quant_state.dtype or torch.float32

    @property
    def state(self) -> PackedWeight:
        return self.packed(torch.empty(0, dtype=torch.uint8)).with_codes(None)

    @state.setter
    def state(self, weight: PackedWeight) -> None:
        self.quant_state = state_of(weight)

    def packed(self, codes: Tensor) -> PackedWeight:
        return with_state(codes, self.quant_state)


class Int8Parametrization(Decoder):
    """What pickles of format version 1 hold for an int8 weight. It does not know its shape."""

    def __setstate__(self, held: dict[str, Any]) -> None:
        if "SCB" in held:
            format, tensors = Int8(held.pop("threshold")), (None, held.pop("SCB"))
            held["state"] = PackedWeight(format, (), held["dtype"], tensors)
        super().__setstate__(held)

    def packed(self, codes: Tensor) -> PackedWeight:
        return super().packed(codes)._replace(shape=codes.shape)


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """Quantize the float parameter `param_name` of `module`, of any shape, and freeze it."""
    check_quant_type(quant_type)
    blocksize = DEFAULT_BLOCKSIZE if blocksize is None else blocksize
    format = BY_QUANT_TYPE[quant_type].from_options(blocksize, compress_statistics)
    name = f"{param_name} of {type(module).__name__}"
    weight = format.quantize(_parameter(module, param_name), name)
    register_codes(module, param_name, weight.codes, Bnb4bitParametrization(state_of(weight)))


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: Device
) -> None:
    """Decode a parameter that already holds packed codes under the state in `qs_dict`.

    The parameter is what `quantize_4bit` returned, and reads as the shape and dtype of that state.
    """
    stored = stored_tensor("the packed data", _parameter(module, param_name), None)
    weight = FP4().read(stored, qs_dict, None, device)
    decoder = Bnb4bitParametrization(state_of(weight))
    register_codes(module, param_name, weight.codes.to(device=device), decoder)


def _parameter(module: nn.Module, name: str) -> nn.Parameter:
    if parametrize.is_parametrized(module, name):
        raise ValueError(f"{name!r} of {type(module).__name__} is parametrized already")
    if not hasattr(module, name):
        raise AttributeError(f"{type(module).__name__} has no parameter {name!r}")
    if not isinstance(parameter := getattr(module, name), nn.Parameter):
        raise TypeError(f"{name!r} is a {type(parameter).__name__}, not a parameter")
    return parameter


def quantized_attributes(module: nn.Module) -> list[str]:
    """Return the names of the parameters of `module` that are held as codes."""
    return [name for name in getattr(module, "parametrizations", ()) if _find(module, name)]


def register_codes(module: nn.Module, name: str, codes: Tensor, decoder: Decoder) -> None:
    """Replace the parameter `name` by `codes`, which are bytes, read through `decoder`."""
    setattr(module, name, nn.Parameter(codes, requires_grad=False))
    parametrize.register_parametrization(module, name, decoder, unsafe=True)
    module.register_state_dict_post_hook(functools.partial(_save, name))
    module.register_load_state_dict_pre_hook(functools.partial(_load, name))
    _allow_pickling(module)


def remove_codes(module: Any, name: str, dtype: torch.dtype) -> None:
    """Undo `register_codes`: `name` becomes a frozen parameter that holds the decoded values."""
    held = module.parametrizations[name]
    values = held[0].values(held.original, dtype)
    # PyTorch changes the class that it made up for this module, which deep copies share.
    shared = type(module)
    module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    module.register_parameter(name, nn.Parameter(values, requires_grad=False))


def _find(module: Any, name: str) -> Decoder | None:
    """Return the parametrization of `name`, unless it has been removed since."""
    first = module.parametrizations[name][0] if parametrize.is_parametrized(module, name) else None
    return first if isinstance(first, Decoder) else None


def _save(name: str, module: Any, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    if (decoder := _find(module, name)) is not None:
        state_dict[prefix + name] = state_dict.pop(f"{prefix}parametrizations.{name}.original")
        decoder.save_scales(prefix + name, state_dict)


def _load(
    name: str,
    module: Any,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    key, decoder = prefix + name, _find(module, name)
    if decoder is None or key not in state_dict:
        return
    stored, codes = state_dict.pop(key), module.parametrizations[name].original
    assigns = metadata.get("assign_to_params_buffers", False)
    try:
        stored = stored_tensor("it", stored, None if assigns else codes.device)
        check_stored_bias(module, state_dict, prefix, assigns)
        moves = assigns and stored.device != codes.device
        old = torch.empty_like(codes, device=stored.device) if moves else codes
        codes = decoder.load(key, stored, state_dict, old)
    except (TypeError, ValueError) as error:
        error_msgs.append(f'cannot load "{key}": {error}')
        # PyTorch goes on to load the module's other parameters, which are to stay as they are.
        state_dict.update(module.named_parameters(prefix.rstrip("."), recurse=False))
    state_dict[f"{prefix}parametrizations.{name}.original"] = codes


def _allow_pickling(module: nn.Module) -> None:
    # PyTorch refuses, as it has made up a class for this one module; we make it up again on load.
    type(module).__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    base: Any = parametrize.type_before_parametrizations(module)
    return _rebuild, (base, list(module.parametrizations)), base.__getstate__(module)


def _rebuild(base: type[nn.Module], names: list[str]) -> nn.Module:
    module = base.__new__(base)
    nn.Module.__init__(module)
    for name in names:
        module.register_parameter(name, nn.Parameter(torch.empty(0)))
        parametrize.register_parametrization(module, name, nn.Identity())
    _allow_pickling(module)
    return module
