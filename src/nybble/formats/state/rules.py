"""The optimizers' rules: which slots each keeps, and the numbers that it gives its kernel."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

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
# A step's number, or a float64 tensor of several. In a capturable step it is one, as `lr` may be,
# so a formula must not branch on either.
Step = Any


def _at_most_one(value: Step) -> Step:
    return value.clamp(max=1) if isinstance(value, Tensor) else min(value, 1)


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
    orthogonalizes = False  # whether the kernel's direction is only the start of the step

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
        self.check_bits(settings)
        return settings

    def check_bits(self, settings: Settings) -> None:
        if settings.optim_bits == 4 and (obstacle := self.obstacle_to_4_bits(settings)):
            raise ValueError(f"4 bits are too few for {obstacle}; use optim_bits=8")

    def obstacle_to_4_bits(self, settings: Settings) -> str | None:
        """Name a slot that would keep the noise of its roundings for too long."""
        return None

    def check_new_group(self, settings: Settings) -> None:
        """Refuse what is a mistake in a constructor, although a scheduler may pass through it."""

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        """Return for each slot whether these settings need it."""
        return tuple(not slot.optional for slot in self.slots)

    def initial_value(self, settings: Settings) -> float:
        return 0.0

    def coefficients(self, settings: Settings, step: Step) -> Coefficients:
        """`step` counts from 1."""
        lr, (beta1, beta2, *_) = settings.lr, (*settings.betas, 0.0)
        found = {"lr": lr, "gradient_scale": -1.0 if settings.maximize else 1.0}
        found |= {"keep1": beta1, "gain1": 1 - beta1, "keep2": beta2, "gain2": 1 - beta2}
        if self.can_decouple_decay and settings.decoupled_weight_decay:
            found["shrink"] = 1 - lr * settings.weight_decay
        else:
            found["coupled_decay"] = settings.weight_decay
        if self.can_correct_bias and settings.bias_correction:
            found |= {"weight1": 1 / (1 - beta1**step), "weight2": (1 - beta2**step) ** -0.5}
        return Coefficients(eps=settings.eps, **found | self.own_coefficients(settings, step))

    def own_coefficients(self, settings: Settings, step: Step) -> dict[str, float]:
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

    def obstacle_to_4_bits(self, settings: Settings) -> str | None:
        return "the running maximum of amsgrad" if settings.amsgrad else None


class Lamb(Adam):
    name = "lamb"


class AdEMAMix(Rule):
    """Keeps a fast mean, a mean square and a slow mean."""

    name = kernel = "ademamix"
    slots = Slot(1, row=0), Slot(2, False, is_square=True), Slot(1, row=1)
    options = "alpha", "t_alpha", "t_beta3"
    beta_count = 3
    can_correct_bias = can_decouple_decay = True

    def own_coefficients(self, settings: Settings, step: Step) -> dict[str, float]:
        beta1, _, beta3 = settings.betas
        if settings.t_beta3 and beta1 < beta3:  # warming up, so that the half-life grows evenly
            progress = _at_most_one(step / settings.t_beta3)
            first = 1 / math.log(beta1) if beta1 else 0.0
            beta3 = math.e ** (1 / ((1 - progress) * first + progress / math.log(beta3)))
        alpha = settings.alpha * _at_most_one(step / (settings.t_alpha or step))
        return {"keep3": beta3, "gain3": 1 - beta3, "extra_weight": alpha}

    def obstacle_to_4_bits(self, settings: Settings) -> str | None:
        return "AdEMAMix's slow mean"


class Momentum(Rule):
    name = kernel = "momentum"
    slots = (Slot(1, optional=True),)
    options = ("nesterov",)
    beta_names = "momentum", "dampening"
    torch_keys = ("momentum_buffer",)

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        return (settings.betas[0] != 0,)

    def check_new_group(self, settings: Settings) -> None:
        if settings.nesterov and (settings.betas[0] == 0 or settings.betas[1] != 0):
            raise ValueError("nesterov needs a momentum, and no dampening")

    def own_coefficients(self, settings: Settings, step: Step) -> dict[str, float]:
        momentum, dampening = settings.betas
        is_later = _at_most_one(step - 1)  # the first step starts from the whole gradient
        found = {"keep1": is_later * momentum, "gain1": 1 - is_later * dampening}
        return found | {"weight1": momentum, "extra_weight": 1} if settings.nesterov else found


class Lars(Momentum):
    name = "lars"


class RMSprop(Rule):
    """Keeps a mean square, a momentum and a mean. With the mean, the first is the variance."""

    name = kernel = "rmsprop"
    slots = Slot(1, is_square=True), Slot(2, optional=True), Slot(3, optional=True)
    options = ("centered",)
    beta_names = "alpha", "momentum"
    torch_keys = "square_avg", "momentum_buffer", "grad_avg"

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        return True, settings.betas[1] != 0, settings.centered

    def obstacle_to_4_bits(self, settings: Settings) -> str | None:
        return "the mean that centered=True subtracts" if settings.centered else None


class Adagrad(Rule):
    name, kernel, slots = "adagrad", RMSprop.kernel, RMSprop.slots
    options = "lr_decay", "initial_accumulator_value"

    def initial_value(self, settings: Settings) -> float:
        return settings.initial_accumulator_value

    def obstacle_to_4_bits(self, settings: Settings) -> str | None:
        return "Adagrad's sum, which never forgets"

    def own_coefficients(self, settings: Settings, step: Step) -> dict[str, float]:
        return {"lr": settings.lr / (1 + (step - 1) * settings.lr_decay), "keep1": 1, "gain1": 1}


class Lion(Rule):
    name = kernel = "lion"
    slots = (Slot(1),)
    can_decouple_decay = True


class Muon(Rule):
    """Its kernel runs twice: to blend gradient and momentum, and to apply that once orthogonal."""

    name, kernel, slots = "muon", Momentum.kernel, Momentum.slots
    options = "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn"
    beta_count, beta_names, torch_keys = 1, ("momentum",), Momentum.torch_keys
    orthogonalizes = True

    def settings(self, config: Mapping[str, Any]) -> Settings:
        settings = super().settings(config)
        terms, steps = settings.ns_coefficients, settings.ns_steps
        if not (isinstance(terms, tuple) and len(terms) == 3 and all(map(is_number, terms))):
            raise ValueError(f"ns_coefficients must be three numbers, got {terms!r}")
        if not (isinstance(steps, numbers.Integral) and 0 <= steps < 100):
            raise ValueError(f"ns_steps must be an integer from 0 to 99, got {steps!r}")
        if (name := settings.adjust_lr_fn) not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', got {name!r}")
        if settings.skip_zeros or settings.max_unorm:
            raise ValueError("Muon moves whole matrices, and has neither skip_zeros nor max_unorm")
        return settings

    def uses(self, settings: Settings) -> tuple[bool, ...]:
        return (True,)

    def own_coefficients(self, settings: Settings, step: Step) -> dict[str, float]:
        """These write the blend to a parameter of zeros."""
        (momentum,), found = settings.betas, {"lr": -1.0, "coupled_decay": 0.0}
        if settings.nesterov:
            found |= {"weight1": momentum, "extra_weight": 1 - momentum}
        return found

    @staticmethod
    def descent(shape: tuple[int, ...], settings: Settings, step: Step) -> Coefficients:
        """Return the numbers that apply an orthogonal direction to a matrix of this shape."""
        rows, columns = shape
        if settings.adjust_lr_fn == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        else:
            factor = math.sqrt(max(1, rows / max(columns, 1)))
        return Coefficients(settings.lr * factor, shrink=1 - settings.lr * settings.weight_decay)
