"""A model's layers as the structs of the CPU's one call. What it cannot run raises `NoKernel`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nybble.backends.cpu.blocks import Description, Fields, NoKernel
from nybble.internals.pytorch import has_hooks
from nybble.internals.transformers import has_experts_interface
from nybble.models.annotations import Config
from nybble.models.experts.stack import stacks_of
from nybble.models.families import Family
from nybble.nn import Linear8bitLt, QuantizedLinear

_NORMS = "before_attention", "after_attention", "before_mlp", "after_mlp"


def _plain_parts(layer: Any) -> tuple[Any, Any, float]:
    """Return a layer without its LoRA, that adapter's two layers if it has one, and its scaling."""
    if not type(layer).__module__.startswith("peft.tuners.lora.") or has_hooks(layer):
        return layer, None, 0.0
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters and layer.merged:
        raise NoKernel("an adapter is still to be unmerged")
    if layer.disable_adapters or layer.merged or not names:
        return layer.base_layer, None, 0.0
    name, pair = names[0], (layer.lora_A[names[0]], layer.lora_B[names[0]])
    if len(names) > 1 or name in layer.lora_variant or any(x.bias is not None for x in pair):
        raise NoKernel("it adds only one plain LoRA to a layer")
    if layer.lora_dropout[name].training and getattr(layer.lora_dropout[name], "p", 0):
        raise NoKernel("it has no dropout")
    return layer.base_layer, pair, layer.scaling[name]


def _weight_of(layer: Any) -> Any:
    forward, weight = None if has_hooks(layer) else type(layer).forward, None
    if forward is nn.Linear.forward:
        weight = layer.weight
    elif forward in (QuantizedLinear.forward, Linear8bitLt.forward):
        weight = layer.packed_weight()
    if weight is None:
        raise NoKernel(f"it cannot stand in for this {type(layer).__name__}")
    return weight


class Described:
    def __init__(self, config: Config, family: Family) -> None:
        self._config, self._family, self._size = config, family, config.hidden_size
        self.description = Description()
        self.weights: list[Any] = []  # of the large products

    def linear(self, layer: Any, outputs: int, inputs: int) -> Fields:
        base, adapter, scaling = _plain_parts(layer)
        weight, matrix = _weight_of(base), self.description.matrix
        self.weights.append(weight)
        fields = {"weight": matrix(weight, outputs, inputs), "scaling": scaling}
        fields["bias"] = self.description.floats(base.bias, outputs)
        if adapter is not None:
            down, up = map(_weight_of, adapter)
            if not isinstance(down, Tensor) or not isinstance(up, Tensor):
                raise NoKernel("an adapter is quantized")
            fields |= {
                "down": matrix(down, len(down), inputs),
                "up": matrix(up, outputs, len(down)),
            }
        return fields

    def _inputs(self, owner: Any, names: Sequence[str], sizes: list[int]) -> list[Fields]:
        sizes = [sum(sizes)] if len(names) == 1 else sizes
        pairs = zip(names, sizes, strict=True)
        return [self.linear(getattr(owner, name), size, self._size) for name, size in pairs]

    def block(self, block: Any, layer: Any) -> Fields:
        config, family, floats = self._config, self._family, self.description.floats
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        size, head_size = self._size, layer.self_attn.head_dim
        sizes = [count * head_size for count in (heads, key_heads, key_heads)]
        *attending, sinks = block.attending
        attention = {"heads": heads, "key_heads": key_heads, "size": head_size}
        attention |= dict(zip(("scale", "window", "softcap"), attending, strict=True))
        for name, weight in zip(("query_norm", "key_norm"), block.head_norms, strict=True):
            attention[name] = floats(weight, head_size)
        if sinks is not None:
            attention["sinks"] = floats(sinks, heads)["values"]
        return {
            **{name: floats(x, size) for name, x in zip(_NORMS, block.norms, strict=True)},
            "attention_inputs": self._inputs(layer.self_attn, family.attention_inputs, sizes),
            "attention_output": self.linear(layer.self_attn.o_proj, size, sizes[0]),
            "attention": attention,
            **self._mlp(getattr(layer, family.mlp), family.router_of(layer)),
        }

    def _mlp(self, mlp: Any, router: Any) -> Fields:
        if router is not None:
            return {"mixture": self._mixture(router, mlp.experts)}
        inner = self._config.intermediate_size
        return {
            "mlp_inputs": self._inputs(mlp, self._family.mlp_inputs, [inner, inner]),
            "mlp_output": self.linear(mlp.down_proj, self._size, inner),
        }

    def _mixture(self, router: Any, experts: Any) -> Fields:
        is_known = type(router).__module__.startswith("transformers.")
        if not is_known or not has_experts_interface(experts):
            raise NoKernel("a router or its experts have adapters, or have been replaced")
        count, size = len(router.weight), self._size
        if not 0 < router.top_k <= count:
            raise NoKernel("a router chooses more experts than it has")
        inner = experts.down_proj.shape[1 if experts.is_transposed else 2]
        fields = {
            "router": {
                "weight": self.description.matrix(router.weight, count, size),
                "bias": self.description.floats(getattr(router, "bias", None), count),
            },
            "gate_up": self._stack(experts, "gate_up_proj", count, 2 * inner, size),
            "down": self._stack(experts, "down_proj", count, size, inner),
            "chosen": router.top_k,
            "shares_sum_to_one": bool(getattr(router, "norm_topk_prob", True)),
        }
        if self._family.is_clamped:
            fields |= {"is_clamped": True, "steepness": experts.alpha, "limit": experts.limit}
        return fields

    def _stack(self, experts: Any, name: str, count: int, outputs: int, inputs: int) -> Fields:
        held: Any = stacks_of(experts).get(name, (None, None))
        stack, codes = held
        if experts.is_transposed != (stack is not None and stack.transposed):
            raise NoKernel("the rows of an expert do not run along its inputs")
        weight: Any = getattr(experts, name) if stack is None else stack.packed(codes)
        if tuple(weight.shape) != (count, outputs, inputs):
            raise NoKernel(f"{name} is not of shape {count, outputs, inputs}")
        shape = count * outputs, inputs
        rows = weight.data.flatten(0, 1) if stack is None else weight.format.reshape(weight, shape)
        self.weights.append(rows)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return {
            "weight": self.description.matrix(rows, *shape),
            "bias": self.description.floats(bias, count, outputs),
        }
