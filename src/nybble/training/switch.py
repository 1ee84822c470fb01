"""Which module gets which patch, and the report of that."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nybble.internals.forwards import has_own_forward, patch_of
from nybble.internals.pytorch import HAS_LAZY_TENSORS
from nybble.internals.transformers import CACHE_NAMES, attention_of, defer_checkpoint
from nybble.nn import QuantizedLinear
from nybble.training import block, eight_bit, patches, pieces, reading
from nybble.training.packing import Documents
from nybble.training.patches import Patch, Unserved

# A model's entry under this name holds its options, and says that its patches are on.
_STATE = "_nybble_training"
_NAMES = {pieces.LORA: "LoRA layers", pieces.MLP: "MLPs", pieces.NORM: "norms"}
_INPUTS = "input_ids", "inputs_embeds"
_linears_made = 0


@functools.cache
def _count_new_linears() -> None:
    """Adapters may be added after the patches. Walking the model at each step would be slow."""

    def count(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        global _linears_made
        _linears_made += isinstance(child, nn.Linear)

    nn.modules.module.register_module_module_registration_hook(count)


def is_on(model: nn.Module) -> bool:
    return _STATE in vars(model)


def switch_on(model: nn.Module, compute: str | None = None, offload: bool = False) -> None:
    if compute not in (None, *eight_bit.COMPUTES):
        raise ValueError(f"compute must be None, 'fp8' or 'int8', got {compute!r}")
    _count_new_linears()
    state: dict[str, Any] = {"root": model, "compute": compute, "offload": bool(offload)}
    for module in model.modules():
        if module is model or hasattr(type(module), "get_output_embeddings"):
            vars(module)[_STATE] = state
    _patch_all(state)
    state["told"] = set(survey(model).unchanged.values())


def switch_off(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_STATE, None)
        defer_checkpoint(module, False)
        patches.remove(module)


def _head_of(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None


def _assign(model: nn.Module, state: dict[str, Any]) -> Iterator[tuple[str, nn.Module, Patch]]:
    heads = {_head_of(module) for module in model.modules() if is_on(module)} - {None}
    in_heads = {part for head in heads for part in head.modules()}
    for name, module in model.named_modules():
        if is_on(module):
            yield name, module, _model_forward
        elif module in heads:
            yield name, module, pieces.HEAD
        elif block.family_of_block(module):
            yield name, module, block.BlockPatch(state["offload"])
        elif reading.is_lora(module):
            yield name, module, pieces.LORA
        elif reading.mlp_names(module):
            yield name, module, pieces.MLP
        elif reading.norm_offset(module) is not None:
            yield name, module, pieces.NORM
        elif state["compute"] and isinstance(module, QuantizedLinear) and module not in in_heads:
            yield name, module, pieces.EIGHT_BIT[state["compute"]]


def _patch_all(state: dict[str, Any]) -> None:
    state["linears"] = _linears_made
    wanted = {module: patch for _, module, patch in _assign(state["root"], state)}
    for module in state["root"].modules():
        if (patch := wanted.get(module)) is None:
            patches.remove(module)
        elif patch is _model_forward:
            if patch_of(module) is None and not patches.is_wrapped(module):
                patches.install(module, patch)
        elif not has_own_forward(module):
            patches.install(module, patch)


def _model_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    forward = functools.partial(patches.call_original, model)
    if (state := vars(model).get(_STATE)) is None:
        return forward(*args, **kwargs)
    has_labels = kwargs.get("labels") is not None
    if state["linears"] != _linears_made and (has_labels or patches.is_training(model)):
        _patch_all(state)
        for reason in set(survey(state["root"]).unchanged.values()) - state["told"]:
            state["told"].add(reason)
            warnings.warn(f"nybble leaves a module as it is: {reason}", RuntimeWarning, 1)
    if has_labels and HAS_LAZY_TENSORS and (head := _head_of(model)) is not None:
        token = pieces.scored_head.set(head)
        try:
            return forward(*args, **kwargs)
        finally:
            pieces.scored_head.reset(token)
    if is_fused := _has_fused_blocks(model):
        for item in model.layers:
            defer_checkpoint(item)
    is_scored = pieces.scored_head.get() is not None and torch.is_grad_enabled()
    has_cache = kwargs.get("use_cache") or any(kwargs.get(x) is not None for x in CACHE_NAMES)
    is_plain = (model.training or is_scored) and not has_cache and len(args) < 2
    if is_plain and is_fused:
        packing = _for_documents(model, args, kwargs)
        # By default transformers would fill a cache that nobody reads, and miss the documents.
        kwargs |= packing | {"use_cache": False} if is_scored or packing else {}
    return forward(*args, **kwargs)


def _has_fused_blocks(model: Any) -> bool:
    blocks = getattr(model, "layers", None)
    return isinstance(blocks, nn.ModuleList) and all(
        isinstance(patch_of(item), block.BlockPatch) for item in blocks
    )


def _for_documents(model: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which the blocks keep packed documents apart by themselves."""
    positions, config = kwargs.get("position_ids"), model.config
    tokens = next((x for x in (*args, *map(kwargs.get, _INPUTS)) if x is not None), None)
    is_causal = kwargs.get("is_causal", getattr(config, "is_causal", True))
    if (
        not is_causal
        or getattr(config, "use_bidirectional_attention", False)
        or attention_of(model) not in ("sdpa", "eager")  # the others need no large mask
        or kwargs.get("attention_mask") is not None
        or positions is None
        or tokens is None
        or (documents := Documents.of(positions, len(tokens))) is None
    ):
        return {}
    # transformers passes on a mask of four dimensions. This one fails wherever it is used.
    unusable = positions.new_empty(0, 0, 0, 0, dtype=torch.bool)
    return {"attention_mask": unusable, block.DOCUMENTS: documents}


@dataclasses.dataclass(frozen=True)
class TrainingReport:
    """`changed` counts the fused modules of each kind. `unchanged` says why another is not."""

    changed: dict[str, int]
    unchanged: dict[str, str]

    def __str__(self) -> str:
        kinds = [f"{kind} ({count})" for kind, count in self.changed.items()]
        lines = [f"training fuses: {', '.join(kinds) or 'nothing'}"]
        for reason, count in collections.Counter(self.unchanged.values()).items():
            first = next(name for name, own in self.unchanged.items() if own == reason)
            subject = f"{first} and {count - 1} more run" if count > 1 else f"{first} runs"
            lines.append(f"{subject} as before: {reason}")
        return "\n".join(lines)


def survey(model: nn.Module) -> TrainingReport:
    """Say what a step would fuse, as the model is now."""
    changed, unchanged = collections.Counter[str](), {}
    for name, module, patch in _assign(model, vars(model)[_STATE]) if is_on(model) else ():
        if patch is _model_forward:
            continue
        try:
            if has_own_forward(module):
                raise Unserved("it has a `forward` of its own")
            changed[_kind_of(module, patch)] += 1
        except Unserved as error:
            unchanged[name] = str(error)
    for name, module in model.named_modules() if is_on(model) else ():
        is_adapted = type(module).__module__.startswith("peft.") and hasattr(module, "base_layer")
        if is_adapted and not reading.is_lora(module):
            unchanged[name] = f"nybble does not know {reading.origin_of(module).replace(':', '.')}"
    return TrainingReport(dict(changed), unchanged)


def _kind_of(module: Any, patch: Patch) -> str:
    if not isinstance(patch, pieces.Piece):
        block.check_block(module)
        return "blocks"
    part = patch.read(module)
    if patch.compute:
        return f"products in {eight_bit.available(patch.compute, part.weight)}"
    return _NAMES.get(patch, "losses")
