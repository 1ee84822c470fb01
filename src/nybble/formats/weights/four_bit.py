"""NF4 and FP4, as bitsandbytes stores them: value = table[code] * scale of its block."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble import ops
from nybble.formats.four_bit import (
    DEFAULT_BLOCKSIZE,
    NESTED_BLOCKSIZE,
    as_bytes,
    check_quant_type,
    encoding,
    packed_size,
)
from nybble.formats.grid import PIECE, Grid, as_divisor
from nybble.formats.quant_state import QuantState
from nybble.formats.scales import BLOCKSIZES, Scales, check_blocksize, check_sized
from nybble.formats.tables import shared_table, table_on
from nybble.formats.untrusted import brief
from nybble.formats.weight import PackedWeight, WeightFormat, count_of

_SHORTEST_RUN = 32


@dataclasses.dataclass(frozen=True)
class FourBit(WeightFormat):
    """Blocks run over the flattened tensor. With `nested_blocksize`, the scales have 8 bits."""

    blocksize: int = DEFAULT_BLOCKSIZE
    nested_blocksize: int = 0

    dequantize_kernel = "dequantize_4bit"
    entry_names = (
        *QuantState.valid_qs_keys,
        *(f"quant_state.{key}" for key in QuantState.valid_qs_type_keys),
    )

    def __post_init__(self) -> None:
        check_blocksize(self.blocksize)
        if self.nested_blocksize != 0:
            check_blocksize(self.nested_blocksize, "nested blocksize")

    @classmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float = 0.0) -> "FourBit":
        return cls(blocksize, NESTED_BLOCKSIZE if nested else 0)

    @property
    def tensor_names(self) -> tuple[str, ...]:
        nesting = "nested_absmax", "nested_code", "nested_offset"
        return ("packed", "absmax", *nesting) if self.nested_blocksize else ("packed", "absmax")

    def check(self, weight: PackedWeight) -> None:
        count, purpose = count_of(weight.shape), "a byte for every two values of the state's shape"
        check_sized("the packed data", weight.codes, torch.uint8, packed_size(count), purpose)
        Scales.of(weight).check(count)

    def encode(self, matrix: Tensor) -> PackedWeight:
        packed, absmax = ops.quantize_4bit(matrix, self.name, self.blocksize)
        return PackedWeight(self, matrix.shape, matrix.dtype, (packed[:, None], *self.nest(absmax)))

    def nest(self, absmax: Tensor) -> tuple[Tensor, ...]:
        """Return the tensors that store these float32 scales."""
        if not self.nested_blocksize:
            return (absmax,)
        table = shared_table("dynamic", absmax)
        code, codes, scales, offset = ops.quantize_centered(absmax, table, self.nested_blocksize)
        return codes, scales, code, offset

    def grid(self, matrix: Tensor) -> Grid:
        return _Grid(self, matrix)

    def product_kernel(self, transpose: bool) -> str:
        return "matmul_4bit"

    def decode_rows(self, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        packed, scales, (row_count, columns) = weight.codes, Scales.of(weight), weight.shape
        # `embedding` rejects indices that are negative or too large, and makes no device wait.
        row_ids = torch.arange(row_count, device=packed.device).unsqueeze(1)
        starts = torch.nn.functional.embedding(rows, row_ids) * columns

        # The longest run of a row that never crosses a block's edge.
        run = min(columns & -columns, self.blocksize)
        if run >= _SHORTEST_RUN:
            codes = torch.nn.functional.embedding(rows, packed.reshape(row_count, columns // 2))
            runs = starts + torch.arange(0, columns, run, device=packed.device)
            tensors = codes, scales.decode(runs // self.blocksize)
            picked = PackedWeight(self.of(run, 0), (*rows.shape, columns), dtype, tensors)
            return ops.dequantize(picked, dtype)

        positions = starts + torch.arange(columns, device=packed.device)
        pairs = packed.reshape(-1)[positions // 2].int()
        codes = torch.where(positions % 2 == 0, pairs >> 4, pairs & 15)
        values = shared_table(self.name, packed)[codes] * scales.decode(positions // self.blocksize)
        return values.to(dtype)

    def select(self, stack: PackedWeight, index: int) -> PackedWeight | None:
        count, *shape = stack.shape
        blocks, straddles = divmod(math.prod(shape), self.blocksize)
        if straddles:
            return None
        own = torch.arange(index * blocks, (index + 1) * blocks, device=stack.codes.device)
        tensors = stack.codes.view(count, -1)[index], Scales.of(stack).decode(own)
        return PackedWeight(self.of(self.blocksize, 0), tuple(shape), stack.dtype, tensors)

    def join(self, parts: Sequence[PackedWeight]) -> PackedWeight | None:
        if math.prod(parts[0].shape) % self.blocksize:
            return None
        codes, absmax = map(torch.cat, zip(*(part.tensors for part in parts), strict=True))
        shape = torch.Size([len(parts), *parts[0].shape])
        return PackedWeight(self, shape, parts[0].dtype, (codes, *self.nest(absmax)))

    def gains_for(self, weight: PackedWeight) -> Tensor | None:
        blocks, rest = divmod(count_of(weight.shape), self.blocksize)
        return None if rest else torch.ones(blocks, device=weight.codes.device)

    def rescaled(self, weight: PackedWeight, gains: Tensor) -> PackedWeight:
        """Nested scales keep their steps. New ones would move each further than its gain does."""
        stored: Any = Scales.of(weight)
        blocks = torch.arange(len(gains), device=gains.device)
        absmax = stored.decode(blocks) * gains
        if self.nested_blocksize:
            units = as_divisor(stored.nested_absmax)[blocks // self.nested_blocksize]
            borders = (stored.nested_code[1:] + stored.nested_code[:-1]) / 2
            absmax = torch.bucketize((absmax - stored.nested_offset) / units, borders).byte()
        return weight._replace(tensors=(weight.codes, absmax, *weight.tensors[2:]))

    def entries(self, weight: PackedWeight) -> dict[str, Tensor]:
        return state_of(weight).as_dict(packed=True)

    def read(
        self, codes: Tensor, entries: Mapping[str, Any], shape: Sequence[int] | None, device: Any
    ) -> PackedWeight:
        weight = with_state(codes, QuantState.from_dict(entries, device))
        weight.format.check(weight)
        return weight.with_codes(weight.codes.reshape(-1, 1))

    def stock_settings(self) -> dict[str, Any]:
        return {"load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": self.name}

    def stock_warning(self, weight: PackedWeight) -> str | None:
        if weight.shape[-1] % self.blocksize == 0:
            return None
        return (
            f"blocks of {self.blocksize} span rows of {weight.shape[-1]}, "
            "which bitsandbytes 0.50 misreads on CPUs with AVX-512"
        )


class NF4(FourBit):
    """Levels at the quantiles of the normal distribution."""

    name = "nf4"
    is_lopsided = True


class FP4(FourBit):
    """Levels of a float with a sign, two bits of exponent and one of fraction."""

    name = "fp4"


BY_QUANT_TYPE: dict[Any, type[FourBit]] = {cls.name: cls for cls in (NF4, FP4)}


# A layer looks its format up at every call, since programs may change a `QuantState` at any time.
_BY_SETTINGS = {
    (name, blocksize, nested): cls(blocksize, nested or 0)
    for name, cls in BY_QUANT_TYPE.items()
    for blocksize in BLOCKSIZES
    for nested in (None, *BLOCKSIZES)
}


def with_state(stored: Tensor, state: Any) -> PackedWeight:
    """Return bitsandbytes' pair of packed data and `QuantState` as one weight."""
    inner = state.state2
    nested = None if inner is None else inner.blocksize or 0
    if (format := _BY_SETTINGS.get((state.quant_type, state.blocksize, nested))) is None:
        state.numel()
        check_quant_type(state.quant_type)
        check_blocksize(state.blocksize)
        raise ValueError(f"nested blocksize must be one of {BLOCKSIZES}, got {brief(nested)}")
    if not isinstance(stored, Tensor):
        raise TypeError(f"the packed data must be a tensor, got {type(stored).__name__}")
    if stored.dtype is not torch.uint8:
        stored = as_bytes(stored, state.numel())
    if inner is None:
        return PackedWeight(format, state.shape, state.dtype, (stored, state.absmax))
    offset = state.offset if type(state.offset) is Tensor else state.scales().nested_offset
    tensors = stored, state.absmax, inner.absmax, inner.code, offset
    return PackedWeight(format, state.shape, state.dtype, tensors)


def state_of(weight: PackedWeight) -> QuantState:
    """Undo `with_state`, but for the packed data."""
    absmax, blocksize, nested_absmax, code, offset, nested_blocksize = Scales.of(weight)
    name, inner = weight.format.name, None
    if nested_absmax is not None:
        inner = QuantState(nested_absmax, None, code, nested_blocksize, None, torch.float32)
    table = table_on(name, absmax)
    return QuantState(absmax, weight.shape, table, blocksize, name, weight.dtype, offset, inner)


class _Grid(Grid):
    def __init__(self, format: FourBit, matrix: Tensor) -> None:
        thresholds, codes = encoding(format.name)
        self._thresholds = torch.tensor(thresholds, dtype=torch.float32, device=matrix.device)
        self._codes = torch.tensor(codes, dtype=torch.uint8, device=matrix.device)
        levels = shared_table(format.name, matrix)[self._codes.int()]
        super().__init__(matrix, levels, format.blocksize)
        self._format = format

    def nearest(self, scaled: Tensor) -> Tensor:
        return torch.bucketize(scaled.contiguous(), self._thresholds)

    def fit(self, matrix: Tensor, importance: Tensor | None = None, signed: bool = False) -> None:
        super().fit(matrix, importance, signed)
        wanted, tensors = self.scales, self._format.nest(self.scales)
        self._weight = PackedWeight(self._format, self.shape, self.dtype, (None, *tensors))
        if not self._format.nested_blocksize:
            return
        stored, blocks = Scales.of(self._weight), torch.arange(len(wanted), device=self.device)
        self.scales = stored.decode(blocks)
        # A scale far below its neighbours can round to zero or less. The nested codes ascend.
        while (too_low := (self.scales <= 0) & (wanted >= 0) & (stored.absmax < 255)).any():
            stored.absmax.add_(too_low)
            self.scales = stored.decode(blocks)

    def pack(self, ranks: Tensor) -> PackedWeight:
        flat = ranks.reshape(-1)
        if len(flat) % 2:
            flat = torch.cat([flat, self.nearest(self.levels.new_zeros(1)).to(torch.uint8)])
        byte_of_pair = (self._codes[:, None] * 16 + self._codes).view(-1)
        packed = flat.new_empty(len(flat) // 2)
        for pairs, out in zip(flat.view(-1, 2).split(PIECE), packed.split(PIECE), strict=True):
            torch.index_select(byte_of_pair, 0, (pairs[:, 0] * 16 + pairs[:, 1]).int(), out=out)
        return self._weight.with_codes(packed[:, None])
