"""One optimizer step on many tensors, in one launch.

`table` is `Batch.table` with one more row: how many programs the tensors up to each one take.
A program finds its tensor there, and works on a tile of [BLOCKS, 256] values.
"""

import triton
import triton.language as tl

from nybble.backends import batch as rows
from nybble.backends.batch import Coefficients
from nybble.backends.gpu.blockwise.blocks import magnitude_bits, store_rounded
from nybble.backends.gpu.optimizer.byte_state import decode, encode
from nybble.backends.gpu.optimizer.nibbles import load_nibbles, store_nibbles
from nybble.backends.gpu.optimizer.rules import apply_rule, hashed, round_at_random
from nybble.formats.state.codecs import BLOCKSIZE, BLOCKWISE, FLOAT, FOUR_BIT, PER_TENSOR

CODECS = FLOAT.name, BLOCKWISE.name, PER_TENSOR.name, FOUR_BIT.name

_COUNTS, _STREAMS = tl.constexpr(rows.COUNTS), tl.constexpr(rows.STREAMS)
_PARAMS, _GRADS = tl.constexpr(rows.PARAMS), tl.constexpr(rows.GRADS)
_STATES, _SCALES = tl.constexpr(rows.STATES), tl.constexpr(rows.SCALES)
_PROGRAM_ENDS = tl.constexpr(rows.TABLE_ROWS)
_GRADIENT_FACTOR = tl.constexpr(rows.GRADIENT_FACTOR)
_DIRECTION_FACTOR = tl.constexpr(rows.DIRECTION_FACTOR)
_NEW_MAXIMA = tl.constexpr(rows.NEW_MAXIMA)
_MEASURED_MAXIMA, _MEASURES = tl.constexpr(rows.MEASURED_MAXIMA), tl.constexpr(rows.MEASURES)
_GRADIENT_LIMIT = tl.constexpr(rows.GRADIENT_LIMIT)
_SMALLEST_SCALE = tl.constexpr(rows.SMALLEST_SCALE)
_FLOAT, _BLOCKWISE = tl.constexpr(FLOAT.name), tl.constexpr(BLOCKWISE.name)
_FOUR_BIT, _SLOT_MIXERS = tl.constexpr(FOUR_BIT.name), tl.constexpr(rows.SLOT_MIXERS)
_SKIP, _COEFFICIENTS = tl.constexpr(rows.SKIP), tl.constexpr(rows.COEFFICIENTS)
_COEFFICIENT_ROWS = tl.constexpr(len(Coefficients._fields))
_DRAW, _DRAW_STRIDE = tl.constexpr(rows.DRAW), tl.constexpr(rows.DRAW_STRIDE)
_BLOCKSIZE = tl.constexpr(BLOCKSIZE)


@triton.jit
def _pointer(entry: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, OTHER: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if mask is None else tl.load(pointers, mask=mask, other=OTHER)


@triton.jit
def _block_scales(
    column: tl.tensor,
    tensors: tl.tensor,
    first: tl.tensor,
    SLOT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    scales = _pointer(column + (_SCALES + SLOT) * tensors, tl.float32, False)
    return scales + first // _BLOCKSIZE + tl.arange(0, BLOCKS)[:, None]


@triton.jit
def _load_slot(
    column: tl.tensor,
    tensors: tl.tensor,
    maps: tl.tensor,
    first: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    block_mask: tl.tensor,
    inside: tl.tensor,
    SLOT: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    entry = column + (_STATES + SLOT) * tensors
    if not KIND.slots >> SLOT & 1:
        values = tl.zeros(index.shape, tl.float32)
    elif KIND.codec == _FLOAT:
        values = _load(_pointer(entry, tl.float32, mask is None) + first + index, mask, 0)
    elif KIND.codec == _FOUR_BIT:
        pairs = _pointer(entry, tl.uint8, mask is None) + first // 2
        scales = _load(_block_scales(column, tensors, first, SLOT, index.shape[0]), block_mask, 0)
        values = load_nibbles(pairs, inside, index.shape[0], KIND.squares >> SLOT & 1) * scales
    else:
        SIGNED: tl.constexpr = KIND.signed >> SLOT & 1
        codes = _load(_pointer(entry, tl.uint8, mask is None) + first + index, mask, 127 * SIGNED)
        if KIND.codec == _BLOCKWISE:
            scales = _load(
                _block_scales(column, tensors, first, SLOT, index.shape[0]), block_mask, 0
            )
        else:
            scales = tl.load(_pointer(column + (_SCALES + SLOT) * tensors, tl.float32, False))
        values = decode(codes, maps, SIGNED, KIND.ptx) * scales
    return values


@triton.jit
def _store_slot(
    values: tl.tensor,
    column: tl.tensor,
    tensors: tl.tensor,
    controls: tl.tensor,
    maps: tl.tensor,
    first: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    block_mask: tl.tensor,
    inside: tl.tensor,
    hashes: tl.tensor,
    SLOT: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    entry = column + (_STATES + SLOT) * tensors
    if not KIND.slots >> SLOT & 1:
        pass
    elif KIND.codec == _FLOAT:
        tl.store(_pointer(entry, tl.float32, mask is None) + first + index, values, mask=mask)
    else:
        SQUARE: tl.constexpr = KIND.squares >> SLOT & 1
        if KIND.codec == _BLOCKWISE or KIND.codec == _FOUR_BIT:
            LEAST: tl.constexpr = _SMALLEST_SCALE if KIND.codec == _FOUR_BIT and SQUARE else 0.0
            largest = tl.max(tl.abs(values), 1, keep_dims=True)
            scales = tl.where(largest < _SMALLEST_SCALE, LEAST, largest)
            pointers = _block_scales(column, tensors, first, SLOT, index.shape[0])
            tl.store(pointers, scales, mask=block_mask)
        else:
            scales = tl.load(controls + (_NEW_MAXIMA + SLOT) * tensors)
        reciprocals = tl.where(
            scales < _SMALLEST_SCALE, 0.0, 1 / tl.maximum(scales, _SMALLEST_SCALE)
        )
        if KIND.codec == _FOUR_BIT:
            pairs = _pointer(entry, tl.uint8, mask is None) + first // 2
            store_nibbles(pairs, values * reciprocals, hashes * _SLOT_MIXERS[SLOT], inside, SQUARE)
        else:
            codes = encode(values * reciprocals, maps, KIND.signed >> SLOT & 1, SQUARE, KIND.ptx)
            tl.store(_pointer(entry, tl.uint8, mask is None) + first + index, codes, mask=mask)


@triton.jit
def _live_coefficients(controls: tl.tensor, tensors: tl.tensor) -> Coefficients:
    values = ()  # type: tuple[tl.tensor, ...]
    for row in tl.static_range(_COEFFICIENT_ROWS):
        values += (tl.load(controls + (_COEFFICIENTS + row) * tensors),)
    return Coefficients(*values)


@triton.jit
def _update_tile(
    column: tl.tensor,
    tensors: tl.tensor,
    controls: tl.tensor,
    maps: tl.tensor,
    c: tl.tensor,
    partials: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
    KIND: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Step, or measure into `partials`. `inside` is None for a whole, aligned tile."""
    blocks = tl.arange(0, BLOCKS)[:, None] * _BLOCKSIZE
    # A thread gets the same eight values in every tensor, whatever its dtype.
    index = blocks + tl.max_contiguous(tl.arange(0, _BLOCKSIZE), 8)[None, :]
    mask = None if inside is None else index < inside
    block_mask = None if inside is None else blocks < inside

    params = _pointer(column + _PARAMS * tensors, KIND.param, mask is None) + first + index
    grads = _pointer(column + _GRADS * tensors, KIND.grad, mask is None) + first + index
    param, grad = _load(params, mask, 0).to(tl.float32), _load(grads, mask, 0).to(tl.float32)
    old1 = _load_slot(column, tensors, maps, first, index, mask, block_mask, inside, 0, KIND)
    old2 = _load_slot(column, tensors, maps, first, index, mask, block_mask, inside, 1, KIND)
    old3 = _load_slot(column, tensors, maps, first, index, mask, block_mask, inside, 2, KIND)

    if KIND.live:
        c = _live_coefficients(controls, tensors)
    gradient_scale, lr = c.gradient_scale, c.lr
    if controls is not None:
        gradient_scale *= tl.load(controls + _GRADIENT_FACTOR * tensors)
        lr *= tl.load(controls + _DIRECTION_FACTOR * tensors)
    gradient = gradient_scale * grad
    if KIND.decays_gradient:
        gradient = tl.fma(param, c.coupled_decay, gradient)
    direction, new1, new2, new3 = apply_rule(
        c, gradient, old1, old2, old3, KIND.rule, KIND.slots, KIND.ptx
    )

    is_updated = tl.full(index.shape, True, tl.int1) if mask is None else mask
    if KIND.codec != _FLOAT:
        is_updated &= tl.abs(gradient) < _GRADIENT_LIMIT
    new1, new2 = tl.where(is_updated, new1, 0.0), tl.where(is_updated, new2, 0.0)
    new3 = tl.where(is_updated, new3, 0.0)
    if KIND.skip_zeros:
        new1, new2 = tl.where(grad != 0, new1, old1), tl.where(grad != 0, new2, old2)
        new3 = tl.where(grad != 0, new3, old3)
        is_updated &= grad != 0

    if partials is not None:
        terms = tl.where(is_updated, grad, 0.0), param, tl.where(is_updated, direction, 0.0)
        slots = new1, new2, new3
        for row in tl.static_range(3):
            tl.store(partials + row, tl.sum(terms[row] * terms[row]))
            largest = tl.max(magnitude_bits(slots[row])).to(tl.float32, bitcast=True)
            tl.store(partials + _MEASURED_MAXIMA + row, largest)
    else:
        param = tl.where(is_updated, tl.fma(direction, -lr, c.shrink * param), param)
        hashes = None
        if KIND.stochastic or KIND.codec == _FOUR_BIT:
            stream = tl.load(column + _STREAMS * tensors) + first
            if KIND.live:
                stream += tl.load(controls + _DRAW * tensors).to(tl.int64) * _DRAW_STRIDE
            hashes = hashed(stream.to(tl.uint32) + index.to(tl.uint32))
        if KIND.stochastic:
            param = round_at_random(param, hashes)
        store_rounded(params, param, mask)
        slots = new1, new2, new3
        for slot in tl.static_range(3):
            _store_slot(
                slots[slot],
                column,
                tensors,
                controls,
                maps,
                first,
                index,
                mask,
                block_mask,
                inside,
                hashes,
                slot,
                KIND,
            )


@triton.jit
def _first_program(ends: tl.tensor, tensor: tl.tensor) -> tl.tensor:
    return tl.load(ends + tensor - 1, mask=tensor > 0, other=0)


@triton.jit(do_not_specialize=["tensors"])
def update(
    table: tl.tensor,
    tensors: tl.tensor,
    controls: tl.tensor,
    maps: tl.tensor,
    c: tl.tensor,
    partials: tl.tensor,
    KIND: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """`maps` are the tables of `byte_state`."""
    program, ends = tl.program_id(0), table + _PROGRAM_ENDS * tensors
    tensor, last = program * 0, tensors - 1
    while tensor < last:
        middle = (tensor + last) >> 1
        is_later = tl.load(ends + middle).to(tl.int32) <= program
        tensor, last = tl.where(is_later, middle + 1, tensor), tl.where(is_later, last, middle)

    column = table + tensor
    factors = None if controls is None else controls + tensor
    sums = None if partials is None else partials + program.to(tl.int64) * _MEASURES
    VALUES: tl.constexpr = BLOCKS * _BLOCKSIZE
    first = (program - _first_program(ends, tensor)) * VALUES
    inside = tl.minimum(tl.load(column + _COUNTS * tensors) - first, VALUES).to(tl.int32)
    addresses = tl.load(column + _PARAMS * tensors) | tl.load(column + _GRADS * tensors)
    for slot in tl.static_range(3):
        if KIND.slots >> slot & 1:
            addresses |= tl.load(column + (_STATES + slot) * tensors)

    if KIND.live and partials is None:  # noqa: SIM102 (the first test is made when compiling)
        if tl.load(factors + _SKIP * tensors) != 0:
            return
    if (inside == VALUES) & (addresses & 15 == 0):
        _update_tile(column, tensors, factors, maps, c, sums, first, None, KIND, BLOCKS)
    else:
        _update_tile(column, tensors, factors, maps, c, sums, first, inside, KIND, BLOCKS)


@triton.jit(do_not_specialize=["tensors"])
def sum_partials(
    table: tl.tensor, tensors: tl.tensor, partials: tl.tensor, out: tl.tensor, STEP: tl.constexpr
) -> None:
    tensor, row = tl.program_id(0), tl.program_id(1)
    ends = table + _PROGRAM_ENDS * tensors
    start, end = _first_program(ends, tensor), tl.load(ends + tensor)
    sums, maxima = tl.zeros((STEP,), tl.float32), tl.zeros((STEP,), tl.int32)
    while start < end:
        programs = start + tl.arange(0, STEP)
        values = tl.load(partials + programs * _MEASURES + row, mask=programs < end, other=0)
        sums += values
        maxima = tl.maximum(maxima, magnitude_bits(values))
        start += STEP
    largest = tl.max(maxima).to(tl.float32, bitcast=True)
    tl.store(out + row * tensors + tensor, tl.where(row < _MEASURED_MAXIMA, tl.sum(sums), largest))
