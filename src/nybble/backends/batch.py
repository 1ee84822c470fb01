"""The arguments of the optimizer kernels."""

import dataclasses
import functools
import struct
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from nybble.errors import BackendError
from nybble.formats.state.codecs import SMALLEST_SCALE as SMALLEST_SCALE
from nybble.formats.state.codecs import Codec
from nybble.formats.state.rules import Coefficients as Coefficients
from nybble.formats.state.rules import Rule
from nybble.formats.state.slots import MAX_SLOTS

# Quantized state passes over a gradient that is not below this, because its square would take the
# scale that the neighbours share to infinity.
GRADIENT_LIMIT = 2.0**60
# A value's hash times one of these is the draw that rounds a slot to 4 bits.
SLOT_MIXERS = 0x2C1B3C6D, 0x297A2D39, 0x1B56C4E9
DRAW_STRIDE = 0x2545F491  # by which each `DRAW` moves a stream

# Rows of what `optimizer_measure` returns. It has a column for each tensor.
GRADIENT_SQUARES, PARAM_SQUARES, DIRECTION_SQUARES, MEASURED_MAXIMA = range(4)
MEASURES = MEASURED_MAXIMA + MAX_SLOTS
# Rows of `controls`, likewise. The maxima are the new scales of per-tensor state.
GRADIENT_FACTOR, DIRECTION_FACTOR, NEW_MAXIMA = range(3)
CONTROLS = NEW_MAXIMA + MAX_SLOTS
# Live controls go on with what the host does not know in a capturable step: a flag that leaves the
# tensor as it is, a whole number that varies its draws, and the `Coefficients`.
SKIP, DRAW, COEFFICIENTS = range(CONTROLS, CONTROLS + 3)
LIVE_CONTROLS = COEFFICIENTS + len(Coefficients._fields)
# Rows of `Batch.table`, likewise.
COUNTS, STREAMS, PARAMS, GRADS, STATES = range(5)
SCALES = STATES + MAX_SLOTS
TABLE_ROWS = SCALES + MAX_SLOTS


def is_live(controls: Tensor | None) -> bool:
    return controls is not None and len(controls) == LIVE_CONTROLS


def check_handled(
    backend: str, rule: Rule, codec: Codec, kernels: Collection[str], codecs: Collection[str]
) -> None:
    if rule.kernel not in kernels:
        raise BackendError(f"the {backend} kernels do not have the optimizer rule {rule.kernel!r}")
    if codec.name not in codecs:
        raise BackendError(f"the {backend} kernels cannot store optimizer state as {codec.name!r}")


@dataclasses.dataclass(eq=False)
class Batch:
    """Parameters of one dtype and device that take the same step, with their state.

    `states` and `scales` have a list for each of three slots, empty if it is not in use. Their
    tensors may lie in pinned host memory. With `streams`, 4-bit state is rounded at random, and so
    are the parameters, if `rounds_params`: element `i` of tensor `t` draws the hash of
    `streams[t] + i`.
    """

    rule: Rule
    codec: Codec
    params: list[Tensor]
    grads: list[Tensor]
    states: list[list[Tensor]]
    scales: list[list[Tensor]]
    skip_zeros: bool = False
    streams: list[int] = dataclasses.field(default_factory=list)
    rounds_params: bool = True

    # What the op's check has found.
    is_checked: bool = dataclasses.field(default=False, init=False)
    has_memory: bool = dataclasses.field(default=False, init=False)
    is_dense: bool = dataclasses.field(default=True, init=False)
    paged: list[Tensor] = dataclasses.field(default_factory=list, init=False)
    # Where a backend may keep something for the same parameters' next step, outside any graph.
    kept: dict[str, Any] | None = dataclasses.field(default=None, init=False)

    @property
    def slots(self) -> int:
        """A bit for each slot in use."""
        return sum(1 << slot for slot, tensors in enumerate(self.states) if tensors)

    @property
    def is_stochastic(self) -> bool:
        return bool(self.streams and self.rounds_params)

    @property
    def columns(self) -> tuple[list[Tensor], ...]:
        return self.params, self.grads, *self.states, *self.scales

    def written(self) -> Iterator[Tensor]:
        for tensors in (self.params, *self.states, *self.scales):
            yield from tensors

    def with_columns(self, columns: Sequence[list[Tensor]], streams: list[int]) -> "Batch":
        params, grads, *rest = columns
        states, scales = rest[:MAX_SLOTS], rest[MAX_SLOTS:]
        options = self.skip_zeros, streams, self.rounds_params
        return Batch(self.rule, self.codec, params, grads, states, scales, *options)

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(Tensor.numel, self.params))

    @functools.cached_property
    def address_rows(self) -> list[bytes]:
        return [table_row([*map(Tensor.data_ptr, tensors)]) for tensors in self.columns]

    @functools.cached_property
    def table(self) -> bytes:
        """Sizes, streams and addresses as rows, one after the other. What is absent is 0."""
        zeros = bytes(8 * len(self.params))
        rows = table_row(self.counts), table_row(self.streams), *self.address_rows
        return b"".join([row or zeros for row in rows])


def table_row(numbers: Sequence[int]) -> bytes:
    """Return 64-bit words. Python packs pointers three times as fast as it packs integers."""
    return struct.Struct(f"{len(numbers)}P").pack(*numbers)
