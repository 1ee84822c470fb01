"""The tensors of one parameter's state, and their keys."""

from typing import NamedTuple

MAX_SLOTS = 3
HISTORY_LENGTH = 100  # of the squared gradient norms that percentile clipping keeps
VECTOR_SIZES = {"gnorm_vec": HISTORY_LENGTH, "unorm_vec": 1}
NESTING_KEY = "__bnb_optimizer_quant_state__"


class Slot(NamedTuple):
    """A running average, or the like, with a value for each of the parameter's."""

    number: int  # in its keys: `state1`, `qmap1`, and `absmax1` or `max1`
    signed: bool = True
    # A mean square divides the step. If it rounded to 0, the next step could be enormous.
    is_square: bool = False
    optional: bool = False
    row: int | None = None  # where two slots are stacked under one key

    @property
    def values_key(self) -> str:
        return f"state{self.number}"

    @property
    def map_key(self) -> str:
        return f"qmap{self.number}"
