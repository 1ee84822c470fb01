"""Storing any parameter of any module in 4 bits, decoded each time it is read.

This suits weights that no quantized layer can stand in for, such as fused expert weights. The
checkpoint has the same keys as for a 4-bit layer.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.types import Device

from nybble import ops
from nybble.formats.four_bit import as_bytes
from nybble.formats.quant_state import QuantState
from nybble.functional.four_bit import packed_operand
from nybble.nn import checkpoint4bit
from nybble.nn.params4bit import quantize_weight, read_weight
from nybble.nn.quantized_layer import probe


class Bnb4bitParametrization(nn.Module):
    """Decodes packed codes under `quant_state`, into the dtype that the module was last cast to."""

    def __init__(self, quant_state: QuantState) -> None:
        super().__init__()
        self.quant_state = quant_state
        self.dtype = quant_state.dtype or torch.float32

    def forward(self, quantized_param: Tensor) -> Tensor:
        return ops.dequantize_4bit(*packed_operand(quantized_param, self.quant_state), self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        sample = probe(fn, self.dtype, self.quant_state.absmax.device)
        self.quant_state, self.dtype = self.quant_state.moved_to(sample.device), sample.dtype
        return self


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """Quantize the float parameter `param_name` of `module`, of any shape, and freeze it."""
    packed, state = quantize_weight(
        _parameter(module, param_name),
        f"{param_name} of {type(module).__name__}",
        blocksize=blocksize,
        compress_statistics=compress_statistics,
        quant_type=quant_type,
    )
    _register(module, param_name, packed, state)


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: Device
) -> None:
    """Decode a parameter that already holds packed codes under the state in `qs_dict`."""
    stored = _parameter(module, param_name).detach()
    state = read_weight(stored, qs_dict, device)
    _register(module, param_name, _byte_column(stored, state).to(device=device), state)


def _parameter(module: nn.Module, name: str) -> nn.Parameter:
    if parametrize.is_parametrized(module, name):
        raise ValueError(f"{name!r} of {type(module).__name__} is parametrized already")
    if not hasattr(module, name):
        raise AttributeError(f"{type(module).__name__} has no parameter {name!r}")
    if not isinstance(parameter := getattr(module, name), nn.Parameter):
        raise TypeError(f"{name!r} is a {type(parameter).__name__}, not a parameter")
    return parameter


def _byte_column(stored: Tensor, state: QuantState) -> Tensor:
    # Bytes, because casting the module would change codes that are stored as floats.
    return as_bytes(stored, state.numel()).reshape(-1, 1)


def _register(module: nn.Module, name: str, packed: Tensor, state: QuantState) -> None:
    setattr(module, name, nn.Parameter(packed, requires_grad=False))
    parametrize.register_parametrization(module, name, Bnb4bitParametrization(state), unsafe=True)
    module.register_state_dict_post_hook(functools.partial(_save, name))
    module.register_load_state_dict_pre_hook(functools.partial(_load, name))
    _allow_pickling(module)


def _find(module: Any, name: str) -> Bnb4bitParametrization | None:
    """Return the parametrization of `name`, unless it has been removed since."""
    first = module.parametrizations[name][0] if parametrize.is_parametrized(module, name) else None
    return first if isinstance(first, Bnb4bitParametrization) else None


def _save(name: str, module: Any, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    if (decoder := _find(module, name)) is not None:
        state_dict[prefix + name] = state_dict.pop(f"{prefix}parametrizations.{name}.original")
        checkpoint4bit.save_state(decoder.quant_state, prefix + name, state_dict)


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
    stored, entries = state_dict.pop(key), checkpoint4bit.pop_entries(state_dict, key)
    packed, old = module.parametrizations[name].original, decoder.quant_state
    device = stored.device if metadata.get("assign_to_params_buffers") else packed.device
    try:
        if entries:
            state = checkpoint4bit.load_state(stored, entries, old.shape or (), device)
        else:
            checkpoint4bit.check_unquantized(stored, old.shape or ())
            stored, state = quantize_weight(
                stored.to(device),
                key,
                blocksize=old.blocksize,
                compress_statistics=old.nested,
                quant_type=old.quant_type,
            )
        packed, decoder.quant_state = _byte_column(stored, state), state
    except (TypeError, ValueError) as error:
        error_msgs.append(f'cannot load "{key}": {error}')
    state_dict[f"{prefix}parametrizations.{name}.original"] = packed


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
