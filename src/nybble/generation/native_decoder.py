"""The decoder on the CPU, where all blocks of a step are one native call."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from nybble.backends.cpu import blocks
from nybble.backends.cpu.blocks import Fields, NoKernel
from nybble.backends.native.arguments import DTYPES
from nybble.backends.native.declarations import struct
from nybble.generation.cache import Cache
from nybble.generation.decoder import Decoder, Span
from nybble.generation.obstacles import obstacle_to_decoder
from nybble.internals.pytorch import has_hooks
from nybble.models.annotations import Model
from nybble.nn import Linear8bitLt, QuantizedLinear
from nybble.ops.selection import backend_for

_FEW_TOKENS = 24  # up to here a prompt is bound by memory, as a step is
_NORMS = "before_attention", "after_attention", "before_mlp", "after_mlp"


def decoder_for(model: Model, cache: Cache) -> Decoder:
    """Return the fastest decoder for a model that has no `obstacle_to_decoder`."""
    if backend_for("attend", model.device.type) == "cpu":
        with contextlib.suppress(NoKernel):
            return NativeDecoder(model, cache)
    return Decoder(model, cache)


def runs_natively(model: Any) -> bool:
    """Say whether a model, or the base of a peft model, would get a `NativeDecoder`."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return not obstacle_to_decoder(base) and isinstance(decoder_for(base, Cache()), NativeDecoder)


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


class NativeDecoder(Decoder):
    """Computes in float32, whatever the model's dtype. It raises `NoKernel` for some layers."""

    def __init__(self, model: Model, cache: Cache) -> None:
        super().__init__(model, cache)
        config, family = self._config, self._family
        if family.has_experts:
            raise NoKernel("it has no experts")
        self._description, self._size = blocks.Description(), config.hidden_size
        self._weights: list[Any] = []
        self._fields = list(map(self._describe_block, self._blocks, self._body.layers))
        factors = (1.0, 1.0)
        if family.has_multipliers:
            factors = config.embedding_multiplier, config.residual_multiplier
        self._settings = struct(
            "NybbleModel",
            blocks=len(self._blocks),
            size=self._size,
            activation=getattr(config, family.activation_key) != "silu",
            last_norm=self._description.floats(self._body.norm.weight, self._size),
            **dict(zip(("eps", "norm_offset"), self._norming, strict=True)),
            **dict(zip(("embedding_factor", "residual_factor"), factors, strict=True)),
        )
        self._team = blocks.Team()
        self._suits_prompts = all(
            blocks.is_fastest_for_prompts(weight, model.dtype) for weight in self._weights
        )
        outputs, self._described_head = getattr(self._head, "out_features", 0), None
        with contextlib.suppress(NoKernel):
            head = self._describe(self._head, outputs, self._size)
            self._described_head = struct("NybbleLinear", **head), outputs

    def _describe(self, layer: Any, outputs: int, inputs: int) -> Fields:
        base, adapter, scaling = _plain_parts(layer)
        weight, matrix = _weight_of(base), self._description.matrix
        self._weights.append(weight)
        fields = {"weight": matrix(weight, outputs, inputs), "scaling": scaling}
        fields["bias"] = self._description.floats(base.bias, outputs)
        if adapter is not None:
            down, up = map(_weight_of, adapter)
            if not isinstance(down, Tensor) or not isinstance(up, Tensor):
                raise NoKernel("an adapter is quantized")
            fields |= {
                "down": matrix(down, len(down), inputs),
                "up": matrix(up, outputs, len(down)),
            }
        return fields

    def _describe_inputs(self, owner: Any, names: Sequence[str], sizes: list[int]) -> list[Fields]:
        sizes = [sum(sizes)] if len(names) == 1 else sizes
        pairs = zip(names, sizes, strict=True)
        return [self._describe(getattr(owner, name), size, self._size) for name, size in pairs]

    def _describe_block(self, block: Any, layer: Any) -> Fields:
        config, family, floats = self._config, self._family, self._description.floats
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        sizes = [count * self._head_size for count in (heads, key_heads, key_heads)]
        inner, size = config.intermediate_size, self._size
        query_norm, key_norm = (floats(weight, self._head_size) for weight in block.head_norms)
        attention = {"heads": heads, "key_heads": key_heads, "size": self._head_size}
        attention |= dict(zip(("scale", "window", "softcap"), block.attending, strict=True))
        return {
            **{name: floats(x, size) for name, x in zip(_NORMS, block.norms, strict=True)},
            "attention_inputs": self._describe_inputs(
                layer.self_attn, family.attention_inputs, sizes
            ),
            "attention_output": self._describe(layer.self_attn.o_proj, size, sizes[0]),
            "mlp_inputs": self._describe_inputs(layer.mlp, family.mlp_inputs, [inner, inner]),
            "mlp_output": self._describe(layer.mlp.down_proj, size, inner),
            "attention": attention | {"query_norm": query_norm, "key_norm": key_norm},
        }

    def start(self, prompts: Sequence[list[int]], new_tokens: int) -> None:
        super().start(prompts, new_tokens)
        address, stored = self._description.address, self._cache._of_blocks()
        for block, fields, (keys, values, scales) in zip(
            self._blocks, self._fields, stored, strict=True
        ):
            rotations = self._rotations[block.layer_type]
            fields["attention"] |= {
                **{"keys": address(keys), "values": address(values), "scales": address(scales)},
                **{"dtype": DTYPES.get(keys.dtype, 0), "capacity": keys.shape[2]},
                **{"rotations": address(rotations), "pairs": rotations.shape[-1]},
            }
        self._described = b"".join(struct("NybbleBlock", **fields) for fields in self._fields)

    def threads(self) -> contextlib.AbstractContextManager[None]:
        """After each of PyTorch's operators, its threads would spin on the team's cores."""
        return blocks.openmp_threads(1)

    def _read(self, spans: list[Span], tokens: Tensor) -> Sequence[Tensor]:
        if not self._suits_prompts and tokens.numel() > _FEW_TOKENS:
            with blocks.openmp_threads(self._team.size):
                return [last.float() for last in super()._read(spans, tokens)]
        return self._run(tokens, [(row, start, end - start) for row, start, end in spans]).unbind()

    def step(self) -> Tensor:
        spans = [*zip(itertools.count(), self.lengths.tolist(), itertools.repeat(1))]
        return self._logits(self._run(self.tokens, spans))

    def _run(self, tokens: Tensor, spans: list[tuple[int, int, int]]) -> Tensor:
        embeddings = self._body.embed_tokens(tokens)
        if embeddings.shape != (*tokens.shape, self._size):
            raise ValueError(f"the embeddings have shape {tuple(embeddings.shape)}")
        return self._team.run_blocks(self._settings, self._described, spans, embeddings)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        if self._described_head is not None:
            return self._team.run_linear(*self._described_head, hidden)
        with blocks.openmp_threads(self._team.size):
            return self._head(hidden.to(self._body.norm.weight.dtype))
