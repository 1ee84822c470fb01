"""Storing any parameter of any module in 4 or 8 bits, decoded each time it is read.

This suits weights that no quantized layer can stand in for, such as those of convolutions and
fused experts. In 4 bits the checkpoint has the same keys as for a 4-bit layer. In 8 bits it has
the codes under the parameter's name, and their scales under `name.SCB`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.types import Device

from nybble.formats.four_bit import as_bytes
from nybble.formats.quant_state import QuantState, moved
from nybble.formats.untrusted import stored_tensor
from nybble.nn import checkpoint4bit, int8params
from nybble.nn.lazy_weight import Codes4bit, Codes8bit, LazyWeight
from nybble.nn.params4bit import quantize_weight, read_weight
from nybble.nn.quantized_layer import check_shape, check_stored_bias, probe

__all__ = [
    "Bnb4bitParametrization",
    "replace_parameter_4bit",
    "replace_parameter_4bit_prequantized",
]


class Decoder(nn.Module):
    """Decodes into the dtype that the module was last cast to; if `lazy`, gives a `LazyWeight`."""

    dtype: torch.dtype
    lazy: bool

    def forward(self, quantized_param: Tensor) -> Tensor:
        stored = self._with_scales(quantized_param)
        return LazyWeight(stored, self.dtype) if self.lazy else stored.decode(self.dtype)

    def _with_scales(self, codes: Tensor) -> Codes4bit | Codes8bit:
        raise NotImplementedError

    def save_scales(self, key: str, state_dict: dict[str, Any]) -> None:
        """Put what decodes the codes under `key` beside them in `state_dict`."""
        raise NotImplementedError

    def load(self, key: str, stored: Tensor, state_dict: dict[str, Any], old: Tensor) -> Tensor:
        """Take the scales of `stored` out of `state_dict`, and return codes to replace `old`."""
        raise NotImplementedError


class Bnb4bitParametrization(Decoder):
    """Decodes packed codes under `quant_state`."""

    def __init__(self, quant_state: QuantState, lazy: bool = False) -> None:
        super().__init__()
        self.quant_state, self.lazy = quant_state, lazy
        self.dtype = quant_state.dtype or torch.float32

    def _with_scales(self, codes: Tensor) -> Codes4bit:
        return Codes4bit(codes, self.quant_state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        sample = probe(fn, self.dtype, self.quant_state.absmax.device)
        self.quant_state, self.dtype = self.quant_state.moved_to(sample.device), sample.dtype
        return self

    def save_scales(self, key: str, state_dict: dict[str, Any]) -> None:
        checkpoint4bit.save_state(self.quant_state, key, state_dict)

    def load(self, key: str, stored: Tensor, state_dict: dict[str, Any], old: Tensor) -> Tensor:
        state = self.quant_state
        if entries := checkpoint4bit.pop_entries(state_dict, key):
            state = checkpoint4bit.load_state(stored, entries, state.shape or (), old.device)
        else:
            checkpoint4bit.check_unquantized(stored, state.shape or ())
            stored, state = quantize_weight(
                stored.to(old.device),
                key,
                blocksize=state.blocksize,
                compress_statistics=state.nested,
                quant_type=state.quant_type,
            )
        self.quant_state = state
        return _byte_column(stored, state)


class Int8Parametrization(Decoder):
    """Decodes int8 codes of any shape. `SCB` holds the scales of equal runs of them.

    `threshold` is LLM.int8's, for products with a lazy weight.
    """

    def __init__(
        self, SCB: Tensor, dtype: torch.dtype, lazy: bool = False, threshold: float = 0.0
    ) -> None:
        super().__init__()
        self.SCB, self.dtype, self.lazy, self.threshold = SCB, dtype, lazy, threshold

    def _with_scales(self, codes: Tensor) -> Codes8bit:
        return Codes8bit(codes, self.SCB, self.threshold)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        sample = probe(fn, self.dtype, self.SCB.device)
        self.SCB, self.dtype = moved(self.SCB, sample.device), sample.dtype
        return self

    def save_scales(self, key: str, state_dict: dict[str, Any]) -> None:
        state_dict[f"{key}.SCB"] = self.SCB

    def load(self, key: str, stored: Tensor, state_dict: dict[str, Any], old: Tensor) -> Tensor:
        scales, rows = state_dict.pop(f"{key}.SCB", None), len(self.SCB)
        check_shape(stored.shape, old.shape)
        if (stored.dtype == torch.int8) != (scales is not None):
            raise ValueError("int8 codes and their scales (SCB) must come together")
        if scales is None:
            stored, scales = int8params.quantize_weight(stored.reshape(rows, -1), key)
        self.SCB = int8params.read_scales(scales, rows, old.device)
        return stored.view(old.shape)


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
    register_codes(module, param_name, packed, Bnb4bitParametrization(state))


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: Device
) -> None:
    """Decode a parameter that already holds packed codes under the state in `qs_dict`.

    The parameter is what `quantize_4bit` returned, and reads as the shape and dtype of that state.
    """
    stored = _parameter(module, param_name).detach()
    state = read_weight(stored, qs_dict, device)
    packed = _byte_column(stored, state).to(device=device)
    register_codes(module, param_name, packed, Bnb4bitParametrization(state))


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
    values = held[0]._with_scales(held.original).decode(dtype)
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
