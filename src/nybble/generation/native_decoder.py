"""The decoder on the CPU, where all blocks of a step are one native call."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nybble.backends.cpu import blocks
from nybble.backends.cpu.blocks import NoKernel
from nybble.backends.native.arguments import DTYPES
from nybble.backends.native.declarations import struct
from nybble.generation.cache import Cache
from nybble.generation.decoder import Decoder, Span
from nybble.generation.native_layers import Described
from nybble.generation.obstacles import obstacle_to_decoder
from nybble.models.annotations import Model
from nybble.ops.selection import backend_for

_FEW_TOKENS = 24  # up to here a prompt is bound by memory, as a step is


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


class NativeDecoder(Decoder):
    """Computes in float32, whatever the model's dtype. It raises `NoKernel` for some layers."""

    def __init__(self, model: Model, cache: Cache) -> None:
        super().__init__(model, cache)
        config, family = self._config, self._family
        described, self._size = Described(config, family), config.hidden_size
        self._description = described.description
        self._fields = list(map(described.block, self._blocks, self._body.layers))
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
            blocks.is_fastest_for_prompts(weight, model.dtype) for weight in described.weights
        )
        outputs, self._described_head = getattr(self._head, "out_features", 0), None
        with contextlib.suppress(NoKernel):
            head = described.linear(self._head, outputs, self._size)
            self._described_head = struct("NybbleLinear", **head), outputs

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
