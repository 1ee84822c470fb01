"""What a module computes, as plain data. Each function raises `Unserved` if it cannot tell.

Modules are read at every call, so adapters may be added, switched or disabled at any time.
"""

import functools
import inspect
import pkgutil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.formats.scales import FLOAT_DTYPES
from nybble.formats.weight import PackedWeight
from nybble.internals.forwards import patch_of
from nybble.internals.pytorch import wraps_data
from nybble.nn import QuantizedLinear
from nybble.training.patches import Unserved, check_unaltered

_LORA_LAYERS = (
    "peft.tuners.lora.layer:Linear",
    "peft.tuners.lora.bnb:Linear4bit",
    "peft.tuners.lora.bnb:Linear8bitLt",
)
_ACTIVATIONS = {
    "torch.nn.modules.activation:SiLU": "silu",
    "transformers.activations:SiLUActivation": "silu",
    "transformers.activations:GELUTanh": "gelu_pytorch_tanh",
}


class Adapter(NamedTuple):
    down: Tensor  # peft's A, [rank, inputs]
    up: Tensor  # B, [outputs, rank]
    scale: float  # with dropout's share
    dropout: float


class Linear(NamedTuple):
    weight: PackedWeight | Tensor
    bias: Tensor | None
    adapters: tuple[Adapter, ...] = ()
    compute_dtype: torch.dtype | None = None  # of a packed weight's product, without autocast
    eight_bit: str | None = None  # what a large product with a packed weight computes in
    keeps_dtype: bool = False  # the result has the input's dtype even under autocast


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float


class Mlp(NamedTuple):
    inputs: list[Linear]  # gate and up, or one layer for both
    output: Linear
    activation: str


@functools.cache
def _definer(function: Any) -> str:
    function = inspect.unwrap(function)
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    return f"{function.__module__}:{owner}"


def origin_of(module: nn.Module) -> str:
    """Return `package:Class` for the class that defines what `module` computes."""
    return _definer(type(module).forward)


def is_lora(module: nn.Module) -> bool:
    return origin_of(module) in _LORA_LAYERS


def read_linear(module: Any) -> Linear:
    check_unaltered(module)
    if is_lora(module):
        return read_lora(module)
    if isinstance(module, QuantizedLinear):
        return read_quantized(module)
    return read_head(module)


def read_quantized(module: QuantizedLinear) -> Linear:
    if not origin_of(module).startswith("nybble."):
        raise Unserved(f"nybble does not know {type(module).__name__}")
    if (packed := module.packed_weight()) is None:
        raise Unserved("its weight is not quantized yet")
    eight_bit = getattr(patch_of(module), "compute", None)
    keeps_dtype = type(module).forward is QuantizedLinear.forward
    return Linear(packed, module.bias, (), module.compute_dtype, eight_bit, keeps_dtype)


def read_head(module: Any) -> Linear:
    """Like `read_linear`, for a module whose own hooks will run."""
    if type(module).forward is nn.Linear.forward:
        weight = module.weight
        if not isinstance(weight, nn.Parameter) or weight.dtype not in FLOAT_DTYPES:
            raise Unserved("its weight is not a parameter of 16 or 32 bits")
        return Linear(weight, module.bias)
    if is_lora(module):
        return read_lora(module)
    if isinstance(module, QuantizedLinear):
        return read_quantized(module)
    if type(module).__name__ == "ModulesToSaveWrapper":
        names, copies = module.active_adapters, module.modules_to_save
        is_on = names and not module.disable_adapters and all(name in copies for name in names)
        return read_linear(copies[names[0]] if is_on else module.original_module)
    raise Unserved(f"nybble does not know {type(module).__module__}.{type(module).__name__}")


def read_lora(module: Any) -> Linear:
    if module.merged:
        raise Unserved("its adapters are merged")
    base, downs, adapters = read_linear(module.base_layer), module.lora_A, []
    for name in () if module.disable_adapters else module.active_adapters:
        if name not in downs:
            continue
        if name in module.lora_variant:
            raise Unserved(f"its adapter is a {type(module.lora_variant[name]).__name__}")
        down, up, dropout = downs[name], module.lora_B[name], module.lora_dropout[name]
        check_unaltered(down, up, dropout)
        if {type(down), type(up)} != {nn.Linear} or type(dropout) not in (nn.Dropout, nn.Identity):
            raise Unserved("a part of its adapter has been replaced")
        share = dropout.p if dropout.training and type(dropout) is nn.Dropout else 0.0
        if up.bias is not None or share == 1:
            raise Unserved("its adapter has a bias, or drops everything")
        adapters.append(Adapter(down.weight, up.weight, module.scaling[name] / (1 - share), share))
    return Linear(base.weight, base.bias, (*base.adapters, *adapters), *base[3:])


@functools.cache
def _same_code(function: Any, known: str) -> bool:
    """transformers copies its usual layers word for word into each architecture."""

    def code_of(item: Any) -> Any:
        code = item.__code__
        return code.co_code, code.co_names, code.co_consts, item.__closure__

    if not inspect.isfunction(function) or not function.__module__.startswith("transformers"):
        return False
    return code_of(function) == code_of(pkgutil.resolve_name(f"transformers.models.{known}"))


def norm_offset(module: nn.Module) -> float | None:
    """Return what `module` adds to its weight, if it is an RMS norm."""
    kind, gemma = type(module), "gemma2.modeling_gemma2:Gemma2RMSNorm"
    if _same_code(kind.forward, "llama.modeling_llama:LlamaRMSNorm.forward"):
        return 0.0
    methods = "forward", "_norm"
    is_gemma = all(_same_code(getattr(kind, name, None), f"{gemma}.{name}") for name in methods)
    return 1.0 if is_gemma else None


def read_norm(module: Any) -> Norm:
    if (offset := norm_offset(module)) is None:
        raise Unserved(f"nybble does not know {type(module).__name__}")
    weight = module.weight
    if weight.requires_grad or weight.dim() != 1:
        raise Unserved("its weight is trained, or is not a vector")
    return Norm(weight, module.eps if offset else module.variance_epsilon, offset)


def mlp_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the activation and of the first layers, if `module` is a gated MLP."""
    if _same_code(type(module).forward, "llama.modeling_llama:LlamaMLP.forward"):
        return "act_fn", "gate_proj", "up_proj"
    if _same_code(type(module).forward, "phi3.modeling_phi3:Phi3MLP.forward"):
        return "activation_fn", "gate_up_proj"
    return ()


def read_mlp(module: Any) -> Mlp:
    if not (names := mlp_names(module)):
        raise Unserved(f"nybble does not know {type(module).__name__}")
    gate, *inputs = (getattr(module, name) for name in names)
    if not isinstance(gate, nn.Module) or origin_of(gate) not in _ACTIVATIONS:
        raise Unserved(f"nybble does not have the activation {type(gate).__name__}")
    check_unaltered(gate)
    activation = _ACTIVATIONS[origin_of(gate)]
    return Mlp([*map(read_linear, inputs)], read_linear(module.down_proj), activation)


def check_reachable(x: Any, *parts: Linear | Norm | Mlp) -> None:
    """Require a float tensor, and weights that lie whole on its device."""
    if type(x) is not Tensor or x.dtype not in FLOAT_DTYPES or x.is_nested or not x.numel():
        raise Unserved("its input is not a plain tensor of 16 or 32 bits")
    for part in parts:
        if isinstance(part, Mlp):
            check_reachable(x, *part.inputs, part.output)
            continue
        weight = part.weight.codes if isinstance(part.weight, PackedWeight) else part.weight
        if weight.device != x.device or wraps_data(weight):
            raise Unserved("its weights are sharded, offloaded or on another device")
