"""An optimizer's hyperparameters, and the numbers that they give a kernel at each step."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from nybble.backends.batch import Coefficients
from nybble.formats.optimizer_state import HISTORY_LENGTH

# The kernel's rule for each optimizer name.
RULES = {
    "adam": "adam",
    "lamb": "adam",
    "ademamix": "ademamix",
    "momentum": "momentum",
    "lars": "momentum",
    "rmsprop": "rmsprop",
    "adagrad": "rmsprop",
    "lion": "lion",
}
# PyTorch's names for what bitsandbytes keeps in `betas`.
BETA_NAMES = {
    "momentum": ("momentum", "dampening"),
    "lars": ("momentum", "dampening"),
    "rmsprop": ("alpha", "momentum"),
}


def rule_of(name: object) -> str:
    if not isinstance(name, str) or name not in RULES:
        raise ValueError(f"the optimizer's name must be one of {', '.join(RULES)}, got {name!r}")
    return RULES[name]


class Settings(NamedTuple):
    """All that decides how a parameter is updated, apart from its state."""

    name: str
    lr: float
    betas: tuple[float, ...]
    eps: float = 0.0
    weight_decay: float = 0.0
    maximize: bool = False
    # Of single rules.
    decoupled_weight_decay: bool = True
    bias_correction: bool = True
    amsgrad: bool = False
    nesterov: bool = False
    centered: bool = False
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    alpha: float = 0.0
    t_alpha: float | None = None
    t_beta3: float | None = None
    # Of storage and of limits.
    optim_bits: int = 32
    min_8bit_size: int = 4096
    block_wise: bool = True
    percentile_clipping: int = HISTORY_LENGTH
    max_unorm: float = 0.0
    skip_zeros: bool = False
    stochastic_rounding: bool = False
    seed: int = 0

    @classmethod
    def of(cls, name: str, config: Mapping[str, Any]) -> "Settings":
        """Return the checked settings. Keys that are not fields, or hold None, are passed over."""
        values = {key: config[key] for key in cls._fields[1:] if config.get(key) is not None}
        betas = values.get("betas")
        count = 3 if rule_of(name) == "ademamix" else 2
        if not isinstance(betas, tuple | list) or len(betas) != count:
            raise ValueError(f"betas must be {count} numbers, got {betas!r}")
        values |= {"lr": _plain(values.get("lr")), "betas": tuple(map(_plain, betas))}
        settings = cls(name, **values)
        _check(settings)
        return settings

    @property
    def slots(self) -> tuple[int, ...]:
        """Which of the rule's slots are in use."""
        if self.name == "adagrad":
            return (0,)
        wanted = {
            "adam": (True, True, self.amsgrad),
            "ademamix": (True, True, True),
            "momentum": (self.betas[0] != 0,),
            "rmsprop": (True, self.betas[1] != 0, self.centered),
            "lion": (True,),
        }[RULES[self.name]]
        return tuple(slot for slot, is_wanted in enumerate(wanted) if is_wanted)

    def coefficients(self, step: int) -> Coefficients:
        """`step` counts from 1."""
        rule = RULES[self.name]
        common = Coefficients(self.lr, -1.0 if self.maximize else 1.0, eps=self.eps)
        if self.decoupled_weight_decay and rule in ("adam", "ademamix", "lion"):
            common = common._replace(shrink=1 - self.lr * self.weight_decay)
        else:
            common = common._replace(coupled_decay=self.weight_decay)
        return common._replace(**self._of_rule(rule, step))

    def _of_rule(self, rule: str, step: int) -> dict[str, float]:
        beta1, beta2 = self.betas[:2]
        if self.name == "adagrad":
            return {"lr": self.lr / (1 + (step - 1) * self.lr_decay), "keep1": 1, "gain1": 1}
        if rule == "momentum":
            average = (
                {"keep1": 0, "gain1": 1} if step == 1 else {"keep1": beta1, "gain1": 1 - beta2}
            )
            return {**average, **({"weight1": beta1, "extra_weight": 1} if self.nesterov else {})}
        found = {"keep1": beta1, "gain1": 1 - beta1, "keep2": beta2, "gain2": 1 - beta2}
        if rule in ("adam", "ademamix") and self.bias_correction:
            found |= {"weight1": 1 / (1 - beta1**step), "weight2": (1 - beta2**step) ** -0.5}
        if rule == "ademamix":
            beta3 = _warmed_up(beta1, self.betas[2], step / (self.t_beta3 or step))
            alpha = self.alpha * min(1, step / (self.t_alpha or step))
            found |= {"keep3": beta3, "gain3": 1 - beta3, "extra_weight": alpha}
        return found


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _warmed_up(start: float, end: float, progress: float) -> float:
    """Move from one beta to another so that the half-life grows evenly."""
    if progress >= 1 or end <= start:
        return end
    first = 1 / math.log(start) if start else 0.0
    return math.exp(1 / ((1 - progress) * first + progress / math.log(end)))


_AT_LEAST_ZERO = (
    *("lr", "eps", "weight_decay", "lr_decay", "initial_accumulator_value", "alpha"),
    *("t_alpha", "t_beta3", "min_8bit_size", "max_unorm"),
)
_SWITCHES = tuple(key for key, value in Settings._field_defaults.items() if type(value) is bool)


def check_switch(name: str, value: object) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")


def _is_number(value: object) -> bool:
    return type(value) is float or isinstance(value, numbers.Real)


def _check(settings: Settings) -> None:
    for key in _AT_LEAST_ZERO:
        value = getattr(settings, key)
        if not (
            0 <= value < math.inf
            if _is_number(value)
            else key in ("t_alpha", "t_beta3") and value is None
        ):
            raise ValueError(f"{key} must be a finite number of at least 0, got {value!r}")
    for key in _SWITCHES:
        check_switch(key, getattr(settings, key))
    # Bias correction divides by 1 - beta ** step.
    may_be_one = RULES[settings.name] not in ("adam", "ademamix")
    names = BETA_NAMES.get(settings.name, ("betas[0]", "betas[1]", "betas[2]"))
    for key, beta in zip(names, settings.betas, strict=False):
        if not (_is_number(beta) and (0 <= beta < 1 or (may_be_one and beta == 1))):
            raise ValueError(f"{key} must lie in [0, 1{']' if may_be_one else ')'}, got {beta!r}")
    if settings.optim_bits not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, got {settings.optim_bits!r}")
    percentile = settings.percentile_clipping
    if not isinstance(percentile, numbers.Integral) or not 0 <= int(percentile) <= HISTORY_LENGTH:
        raise ValueError(
            f"percentile_clipping must be an integer from 0 to 100, got {percentile!r}"
        )
    if not isinstance(settings.seed, numbers.Integral):
        raise ValueError(f"seed must be an integer, got {settings.seed!r}")
