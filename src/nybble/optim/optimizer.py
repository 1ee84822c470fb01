"""The bases of the optimizer classes, under the names that bitsandbytes gives them."""

from typing import Any

from torch.optim.optimizer import ParamsT

from nybble.formats.state.rules import RULES, AdEMAMix, rule_named
from nybble.optim.base import Group, MockArgs, Optimizer8bit
from nybble.optim.checkpoints.torch_state import to_torch
from nybble.optim.engine.options import by_name
from nybble.optim.engine.overrides import GlobalOptimManager
from nybble.optim.rule_optimizer import RuleOptimizer

__all__ = [
    "GlobalOptimManager",
    "MockArgs",
    "Optimizer1State",
    "Optimizer2State",
    "Optimizer8bit",
    "RuleOptimizer",
]
# AdEMAMix's settings. As in bitsandbytes, Adam's and LAMB's groups hold them too.
_UNMIXED = {"alpha": 0.0, "t_alpha": None, "t_beta3": None}


def to_torch_state_dict(optimizer: RuleOptimizer) -> dict[str, Any]:
    """Return a `state_dict`, in float32, for PyTorch's Adam, AdamW, SGD, RMSprop or Muon."""
    rule = RULES.get(getattr(optimizer, "optimizer_name", ""))  # a wrapper may forward the name
    if rule is None or not rule.torch_keys:
        raise TypeError(
            f"{type(optimizer).__name__} is not one of nybble's Adam, SGD or RMSprop optimizers"
        )
    if not all(group.get("use_muon", True) for group in optimizer.param_groups):
        raise ValueError("PyTorch needs two optimizers for this one: use its to_torch_state_dicts")
    optimizer.wait_for_paged_state()
    return to_torch(optimizer.state, optimizer.refreshed_groups(), rule)


class _CountedStates(RuleOptimizer):
    """bitsandbytes has one base for the rules with one state tensor, and one for those with two."""

    _STATES: int

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, ...] = (0.9, 0.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        **options: Any,
    ) -> None:
        rule = rule_named(optimizer_name)
        known = [
            key
            for key, item in RULES.items()
            if min(len(item.basic_slots), 2) == self._STATES and not item.orthogonalizes
        ]
        if rule.name not in known:
            base = f"Optimizer{self._STATES}State"
            raise ValueError(f"{base} runs {', '.join(known)}, but not {rule.name}")
        defaults: Group = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        # With `betas` among the defaults, a scheduler would cycle RMSprop's alpha as a momentum.
        defaults |= by_name(betas, rule.beta_names) if rule.beta_names else {"betas": betas}
        defaults |= {name: options.pop(name) for name in rule.beta_names if name in options}
        if self._STATES == 2 and rule.name != AdEMAMix.name:
            defaults |= (unused := {name: options.pop(name) for name in _UNMIXED})
            if any(unused.values()):
                raise ValueError(f"alpha, t_alpha and t_beta3 are for ademamix, not {rule.name}")
        options |= {"optim_bits": optim_bits, "min_8bit_size": min_8bit_size, "is_paged": is_paged}
        options |= {"max_unorm": max_unorm, "skip_zeros": skip_zeros}
        super().__init__(optimizer_name, params, defaults, args, options)


class Optimizer1State(_CountedStates):
    """Runs "momentum", "lars", "rmsprop", "adagrad" or "lion"."""

    _STATES = 1


class Optimizer2State(_CountedStates, defaults={"betas": (0.9, 0.999), **_UNMIXED}):
    """Runs "adam", "lamb" or "ademamix"."""

    _STATES = 2
