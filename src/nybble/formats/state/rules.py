"""The optimizers' rules: which slots each keeps, and the numbers that it gives its kernel."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from nybble.formats.state.settings import Settings, is_number
from nybble.formats.state.slots import Slot


class Coefficients(NamedTuple):
    """The numbers of one step. An average is updated as `keep * average + gain * sample`.

    gradient = gradient_scale * grad + coupled_decay * param
    param = shrink * param - lr * direction
    """

    lr: float
    gradient_scale: float = 1.0
    coupled_decay: float = 0.0
    shrink: float = 1.0
    eps: float = 0.0
    keep1: float = 0.0
    gain1: float = 0.0
    keep2: float = 0.0
    gain2: float = 0.0
    keep3: float = 0.0
    gain3: float = 0.0
    weight1: float = 1.0  # of the first slot in the direction
    weight2: float = 1.0  # of the root of the mean square
    extra_weight: float = 0.0  # of AdEMAMix's slow mean, or of the gradient beside its momentum


RULES: dict[str, "Rule"] = {}


class Rule:
    """A subclass enters `RULES` under its name. Its settings' first two betas are for averages."""

    name: str  # bitsandbytes' `optimizer_name`
    kernel: str  # the arithmetic that the backends have for it, which rules may share
    slots: tuple[Slot, ...]
    options: tuple[str, ...] = ()  # the settings that only this rule takes
    beta_count = 2
    beta_names: tuple[str, ...] = ()  # where PyTorch has names for what is kept in `betas`
    torch_keys: tuple[str, ...] = ()  # PyTorch's name for each slot, if its state can be converted
    can_correct_bias = False
    can_decouple_decay = False

    def __init_subclass__(cls) -> None:
        RULES[cls.name] = cls()

    @property
    def basic_slots(self) -> list[Slot]:
        """Those that bitsandbytes has too."""
        return [slot for slot in self.slots if slot.number == 1 or not slot.optional]

    def settings(self, config: Mapping[str, Any]) -> Settings:
        settings = Settings.of(config, self.beta_count)
        # Bias correction divides by 1 - beta ** step.
        may_be_one = not self.can_correct_bias
        for index, beta in enumerate(settings.betas):
            if not (is_number(beta) and (0 <= beta < 1 or (may_be_one and beta == 1))):
                key = self.beta_names[index] if self.beta_names else f"betas[{index}]"
                end = "]" if may_be_one else ")"
                raise ValueError(f"{key} must lie in [0, 1{end}, got {beta!r}")
        return settings

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        """Return for each slot whether these settings need it."""
        return tuple(not slot.optional for slot in self.slots)

    def initial_value(self, settings: Settings) -> float:
        return 0.0

    def coefficients(self, settings: Settings, step: int) -> Coefficients:
        """`step` counts from 1."""
        lr, (beta1, beta2, *_) = settings.lr, settings.betas
        found = {"lr": lr, "gradient_scale": -1.0 if settings.maximize else 1.0}
        found |= {"keep1": beta1, "gain1": 1 - beta1, "keep2": beta2, "gain2": 1 - beta2}
        if self.can_decouple_decay and settings.decoupled_weight_decay:
            found["shrink"] = 1 - lr * settings.weight_decay
        else:
            found["coupled_decay"] = settings.weight_decay
        if self.can_correct_bias and settings.bias_correction:
            found |= {"weight1": 1 / (1 - beta1**step), "weight2": (1 - beta2**step) ** -0.5}
        return Coefficients(eps=settings.eps, **found | self.own_coefficients(settings, step))

    def own_coefficients(self, settings: Settings, step: int) -> dict[str, float]:
        return {}


def rule_named(name: object) -> Rule:
    if not isinstance(name, str) or name not in RULES:
        raise ValueError(f"the optimizer's name must be one of {', '.join(RULES)}, got {name!r}")
    return RULES[name]


class Adam(Rule):
    """Keeps a mean, a mean square, and the largest mean square so far."""

    name = kernel = "adam"
    slots = Slot(1), Slot(2, False, is_square=True), Slot(3, False, is_square=True, optional=True)
    options = "amsgrad", "bias_correction", "decoupled_weight_decay"
    torch_keys = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
    can_correct_bias = can_decouple_decay = True

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        return True, True, settings.amsgrad


class Lamb(Adam):
    name = "lamb"


class AdEMAMix(Rule):
    """Keeps a fast mean, a mean square and a slow mean."""

    name = kernel = "ademamix"
    slots = Slot(1, row=0), Slot(2, False, is_square=True), Slot(1, row=1)
    options = "alpha", "t_alpha", "t_beta3"
    beta_count = 3
    can_correct_bias = can_decouple_decay = True

    def own_coefficients(self, settings: Settings, step: int) -> dict[str, float]:
        beta1, _, beta3 = settings.betas
        progress = step / (settings.t_beta3 or step)
        if progress < 1 and beta1 < beta3:  # warming up, so that the half-life grows evenly
            first = 1 / math.log(beta1) if beta1 else 0.0
            beta3 = math.exp(1 / ((1 - progress) * first + progress / math.log(beta3)))
        alpha = settings.alpha * min(1, step / (settings.t_alpha or step))
        return {"keep3": beta3, "gain3": 1 - beta3, "extra_weight": alpha}


class Momentum(Rule):
    name = kernel = "momentum"
    slots = (Slot(1, optional=True),)
    options = ("nesterov",)
    beta_names = "momentum", "dampening"
    torch_keys = ("momentum_buffer",)

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        return (settings.betas[0] != 0,)

    def own_coefficients(self, settings: Settings, step: int) -> dict[str, float]:
        momentum, dampening = settings.betas
        found = {"keep1": 0.0, "gain1": 1.0} if step == 1 else {"gain1": 1 - dampening}
        return found | {"weight1": momentum, "extra_weight": 1} if settings.nesterov else found


class Lars(Momentum):
    name = "lars"


class RMSprop(Rule):
    """Keeps a mean square, a momentum and a mean. With the mean, the first is the variance."""

    name = kernel = "rmsprop"
    slots = Slot(1, is_square=True), Slot(2, optional=True), Slot(3, optional=True)
    options = ("centered",)
    beta_names = "alpha", "momentum"

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        return True, settings.betas[1] != 0, settings.centered


class Adagrad(Rule):
    name, kernel, slots = "adagrad", RMSprop.kernel, RMSprop.slots
    options = "lr_decay", "initial_accumulator_value"

    def initial_value(self, settings: Settings) -> float:
        return settings.initial_accumulator_value

    def own_coefficients(self, settings: Settings, step: int) -> dict[str, float]:
        return {"lr": settings.lr / (1 + (step - 1) * settings.lr_decay), "keep1": 1, "gain1": 1}


class Lion(Rule):
    name = kernel = "lion"
    slots = (Slot(1),)
    can_decouple_decay = True
