"""Muon (Jordan et al., 2024) for a model's hidden matrices, and AdamW for the rest."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from nybble.formats.state.rules import RULES, Rule
from nybble.optim.base import Group
from nybble.optim.checkpoints.torch_state import to_torch
from nybble.optim.engine.options import BasicOptions, passed_on
from nybble.optim.rule_optimizer import RuleOptimizer

StateDict = dict[str, Any]

_EMBEDDING_NAMES = re.compile(r"embed|(^|\.)(wte|wpe|shared|lm_head|head)\.")


class Muon(RuleOptimizer):
    """As `torch.optim.Muon` for hidden matrices. Embeddings, heads and other shapes get AdamW.

    `params` may be the model, or its named parameters; from either the embeddings can be told. A
    group that holds both kinds becomes two, unless it sets `use_muon`.
    """

    _PICKLED = (*RuleOptimizer._PICKLED, "_for_adamw")

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | Tensor | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **options: Unpack[BasicOptions],
    ) -> None:
        given = passed_on(locals())
        for_adamw = {key: given.pop(f"adamw_{key}") for key in ("lr", "betas", "eps")}
        self._for_adamw = {key: value for key, value in for_adamw.items() if value is not None}
        defaults = {key: given.pop(key) for key in ("lr", "weight_decay", "momentum", "eps")}
        del given["params"]
        groups = _groups_of(params) if isinstance(params, nn.Module) else params
        super().__init__("muon", groups, defaults | {"use_muon": True}, None, given)

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        return RULES["muon" if group["use_muon"] else "adam"]

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict) or isinstance(param_group["params"], set):
            return super().add_param_group(param_group)  # which names the fault
        given = param_group["params"]
        items = [given] if isinstance(given, Tensor) else list(given)
        if param_group.get("use_muon") is not None:
            parts = {bool(param_group["use_muon"]): items}
        else:
            parts = _divided(items)
        for item in parts.get(True, ()):
            if len(shape := _shape_of(item)) != 2:
                raise ValueError(f"use_muon=True is for matrices, but one has shape {tuple(shape)}")
        for use_muon, params in parts.items():
            group = (param_group if use_muon else self._for_adamw | param_group).copy()
            if use_muon and len(parts) == 2:
                group.pop("betas", None)  # they are AdamW's
            if not use_muon and len(parts) == 2 and isinstance(param_group.get("lr"), Tensor):
                group["lr"] = group["lr"].clone()  # a scheduler writes to each group's
            super().add_param_group(group | {"params": params, "use_muon": use_muon})

    def _merged(self, own: Group, saved: Group) -> Group:
        if saved.get("use_muon", "ns_steps" in saved) is not own["use_muon"]:
            raise ValueError("the checkpoint gives other parameters to Muon than this one does")
        return super()._merged(own, saved)

    def _groups_for(self, use_muon: bool) -> list[Group]:
        return [group for group in self.refreshed_groups() if group["use_muon"] is use_muon]

    def to_torch_state_dicts(self) -> tuple[StateDict, StateDict]:
        """Return a float32 `state_dict` for `torch.optim.Muon`, and one for `torch.optim.AdamW`."""
        self.wait_for_paged_state()
        return (
            to_torch(self.state, self._groups_for(True), RULES["muon"]),
            to_torch(self.state, self._groups_for(False), RULES["adam"]),
        )

    def load_torch_state_dicts(self, muon: StateDict, adamw: StateDict) -> None:
        """Load the `state_dict` of a `torch.optim.Muon`, and that of the `AdamW` beside it."""
        state: StateDict = {}
        groups = {}
        for use_muon, saved in ((True, muon), (False, adamw)):
            theirs, ours = saved["param_groups"], self._groups_for(use_muon)
            name = "Muon" if use_muon else "AdamW"
            if len(theirs) != len(ours):
                raise ValueError(f"{name} was saved with {len(theirs)} groups, not {len(ours)}")
            state |= {f"{name} {index}": value for index, value in saved["state"].items()}
            for own, group in zip(ours, theirs, strict=True):
                indices = [f"{name} {index}" for index in group["params"]]
                groups[id(own)] = group | {"params": indices}
        in_order = [groups[id(group)] for group in self.param_groups]
        self.load_state_dict({"state": state, "param_groups": in_order})


class Muon8bit(Muon, bits=8): ...


class Muon32bit(Muon, bits=32): ...


def _shape_of(item: Any) -> tuple[int, ...]:
    return getattr(item[1] if isinstance(item, tuple) else item, "shape", ())


def _divided(items: list[Any]) -> dict[bool, list[Any]]:
    """Return the parameters for Muon and for AdamW. They may come with their names."""
    parts: dict[bool, list[Any]] = {True: [], False: []}
    for item in items:
        is_embedding = isinstance(item, tuple) and _EMBEDDING_NAMES.search(item[0])
        parts[len(_shape_of(item)) == 2 and not is_embedding].append(item)
    if all(parts.values()) and not isinstance(items[0], tuple):
        warnings.warn(
            "Muon cannot tell embeddings from other matrices among bare tensors, and updates them "
            "all. Pass it the model or its named_parameters(), or set use_muon in each group",
            stacklevel=1,
        )
    return {use_muon: part for use_muon, part in parts.items() if part} or {True: []}


def _groups_of(model: nn.Module) -> list[Group]:
    ends = [item for item in model.modules() if isinstance(item, nn.Embedding | nn.EmbeddingBag)]
    if head := getattr(model, "get_output_embeddings", lambda: None)():
        ends.append(head)
    outer = {id(param) for module in ends for param in module.parameters()}
    parts: dict[bool, list[Tensor]] = {True: [], False: []}
    for name, param in model.named_parameters():
        if param.requires_grad:
            is_outer = id(param) in outer or _EMBEDDING_NAMES.search(name)
            parts[param.dim() == 2 and not is_outer].append(param)
    return [{"params": part, "use_muon": use_muon} for use_muon, part in parts.items() if part]
