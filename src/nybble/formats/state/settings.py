"""An optimizer's hyperparameters."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from nybble.formats.state.codecs import CODECS, FLOAT, Codec
from nybble.formats.state.slots import HISTORY_LENGTH


class Settings(NamedTuple):
    """All that decides how a parameter is updated, apart from its rule and its state."""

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
    ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315)
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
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
    def of(cls, config: Mapping[str, Any], beta_count: int) -> "Settings":
        """Return the checked settings. Keys that are not fields, or hold None, are passed over."""
        values = {key: config[key] for key in cls._fields if config.get(key) is not None}
        betas = values.get("betas")
        if not isinstance(betas, tuple | list) or len(betas) != beta_count:
            raise ValueError(f"betas must be {beta_count} numbers, got {betas!r}")
        values |= {"lr": _plain(values.get("lr")), "betas": tuple(map(_plain, betas))}
        if isinstance(values.get("ns_coefficients"), list):
            values["ns_coefficients"] = tuple(values["ns_coefficients"])
        settings = cls(**values)
        _check(settings)
        return settings

    def codec_for(self, count: int) -> Codec:
        """Return how the new state of a parameter with `count` values is stored."""
        wanted = self.optim_bits, not self.block_wise
        fitting = (item for item in CODECS.values() if (item.bits, item.has_one_scale) == wanted)
        return FLOAT if self.optim_bits == 32 or count < self.min_8bit_size else next(fitting)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


_AT_LEAST_ZERO = (
    *("lr", "eps", "weight_decay", "lr_decay", "initial_accumulator_value", "alpha"),
    *("t_alpha", "t_beta3", "min_8bit_size", "max_unorm"),
)
_SWITCHES = tuple(key for key, value in Settings._field_defaults.items() if type(value) is bool)


def check_switch(name: str, value: object) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")


def is_number(value: object) -> bool:
    return type(value) is float or isinstance(value, numbers.Real)


def _check(settings: Settings) -> None:
    for key in _AT_LEAST_ZERO:
        value = getattr(settings, key)
        is_unset = value is None and key in ("t_alpha", "t_beta3")
        if not (is_unset or (is_number(value) and 0 <= value < math.inf)):
            raise ValueError(f"{key} must be a finite number of at least 0, got {value!r}")
    for key in _SWITCHES:
        check_switch(key, getattr(settings, key))
    if settings.optim_bits not in (4, 8, 32):
        raise ValueError(f"optim_bits must be 4, 8 or 32, got {settings.optim_bits!r}")
    if settings.optim_bits == 4 and not settings.block_wise:
        raise ValueError("4-bit state needs block_wise=True: 16 codes cannot span a whole tensor")
    percentile = settings.percentile_clipping
    if not isinstance(percentile, numbers.Integral) or not 0 <= int(percentile) <= HISTORY_LENGTH:
        raise ValueError(
            f"percentile_clipping must be an integer from 0 to 100, got {percentile!r}"
        )
    if not isinstance(settings.seed, numbers.Integral):
        raise ValueError(f"seed must be an integer, got {settings.seed!r}")
