import itertools
import random

import pytest
import torch

import nybble.functional as F
from nybble.autograd import get_inverse_transform_indices, get_tile_inds, undo_layout

from support.numerics import relative_error

TILED = ["col32", "col_turing", "col_ampere"]
ORDERS = ["row", "col", *TILED, "colx"]


def integers(shape, device="cpu", dtype=torch.int8):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype).to(device)


def laid_out(matrix, order):
    """The flat buffer, from the formula for each element's offset."""
    if order == "col":
        return matrix.T.flatten()
    rows, columns = matrix.shape
    tile = {"col32": 1, "col_turing": 8, "col_ampere": 32}[order]
    padded, r, c = -(-rows // tile) * tile, torch.arange(rows)[:, None], torch.arange(columns)
    j = c % 32
    within = {
        "col32": 32 * r + j,
        "col_turing": 256 * (r // 8) + 128 * (r % 2) + 16 * (j // 4) + 4 * (r % 8 // 2) + j % 4,
        "col_ampere": 1024 * (r // 32) + 32 * (8 * (r % 8 // 2) + 2 * (r % 32 // 8) + r % 2) + j,
    }[order]
    buffer = matrix.new_zeros(padded * -(-columns // 32) * 32)
    buffer[32 * padded * (c // 32) + within] = matrix
    return buffer


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("order", ["col", *TILED])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1), torch.int8), ((37, 70), torch.int8), ((3, 11, 64), torch.int32)]
)
def test_each_element_is_where_the_format_says(device, shape, dtype, order, transpose):
    values = integers(shape, device, dtype)
    matrix = values.flatten(end_dim=-2).T if transpose else values.flatten(end_dim=-2)
    buffer, state = F.transform(values, order, transpose=transpose)
    assert torch.equal(buffer.flatten().cpu(), laid_out(matrix.cpu(), order))
    assert state == (matrix.shape if transpose else shape, order)
    empty, same_state = F.get_transform_buffer(shape, dtype, device, order, transpose=transpose)
    assert (empty.shape, same_state) == (buffer.shape, state)
    assert F.nvidia_transform(values, order, out=empty.fill_(9), transpose=transpose)[0] is empty
    assert torch.equal(empty, buffer)


@pytest.mark.parametrize("shape", [(37, 70), (3, 11, 40), (0, 5)])
def test_any_order_to_any_other(layer_device, shape):
    values = integers(shape, layer_device, torch.int32)
    for first, second in itertools.product(ORDERS, repeat=2):
        buffer, state = F.transform(values, first)
        buffer, state = F.transform(buffer, second, state=state)
        assert torch.equal(F.transform(buffer, "row", state=state)[0], values)


def test_ld_picks_the_dimensions_of_the_rows():
    values = integers((3, 5, 7))
    buffer, state = F.nvidia_transform(values, "col32", ld=[1])
    assert torch.equal(
        F.transform(buffer, "row", state=state)[0], values.transpose(0, 1).flatten(1)
    )


@pytest.mark.parametrize("order", ["col_turing", "col_ampere"])
def test_tile_helpers_and_outlier_columns(device, order):
    values = integers((37, 70), device)
    buffer, state = F.transform(values, order)
    indices = get_tile_inds(order, device)
    found = get_inverse_transform_indices(
        lambda tile: F.transform(tile.to(device), order)[0], indices.shape
    )
    assert torch.equal(found, indices.cpu())
    assert torch.equal(undo_layout(buffer, indices)[:37, :70], values)
    columns = torch.tensor([69, 0, 33, 33], dtype=torch.int32, device=device)
    assert torch.equal(F.extract_outliers(buffer, state, columns), values[:, columns])


def check_igemmlt(device, a_shape, rows):
    a, b = integers(a_shape, device), integers((rows, a_shape[-1]), device)
    expected = (a.double() @ b.double().T).int()
    (a2, sa), (b2, sb) = F.transform(a, "col32"), F.transform(b, "colx")
    c2, sc = F.transform(torch.ones_like(expected), "col32")
    F.igemmlt(a2, b2, c2, sa, sb, sc)
    assert torch.equal(F.transform(c2, "row", state=sc)[0], expected)
    out, state = F.igemmlt(a2, b2, sa, sb)
    assert state == sc
    assert torch.equal(out, c2)


@pytest.mark.parametrize(("a_shape", "rows"), [((1, 1), 1), ((33, 65), 7), ((2, 9, 40), 70)])
def test_igemmlt_in_both_call_forms(device, a_shape, rows):
    check_igemmlt(device, a_shape, rows)


def test_igemmlt_at_random_sizes_up_to_1024(fast_device):
    check_igemmlt(fast_device, (1024, 1024), 1024)
    for leading in [(), (3,)] * 3:
        check_igemmlt(
            fast_device, (*leading, *random.choices(range(1, 1025), k=2)), random.randint(1, 1024)
        )


def test_an_int8_result_saturates():
    a, b = torch.tensor([[100, 1]]).char(), torch.tensor([[2, 0], [-2, 0], [1, 1]]).char()
    (a2, sa), (b2, sb) = F.transform(a, "col32"), F.transform(b, "col_ampere")
    assert F.igemmlt(a2, b2, sa, sb, dtype=torch.int8)[0][0, :3].tolist() == [127, -128, 101]


def test_the_first_llm_int8_pipeline(device):
    x, weight = torch.randn(2, 9, 70).to(device).half(), torch.randn(33, 70).to(device).half()
    x[0, 3, 5], x[1, 2, 60] = 50, -30
    codes, _, row_stats, _, outliers = F.double_quant(x, threshold=6.0)
    weight_codes, _, scales, _, nothing = F.double_quant(weight)
    (a, sa), (b, sb) = F.transform(codes, "col32"), F.transform(weight_codes, "colx")
    result = F.mm_dequant(*F.igemmlt(a, b, sa, sb), row_stats, scales, bias=scales.half())
    F.spmm_coo_very_sparse(outliers, weight_codes.T, scales, out=result)
    assert nothing is None
    assert relative_error(result, x.view(18, 70).double() @ weight.double().T + scales) < 0.01


def test_mismatches_are_named():
    (a, sa), (b, sb) = (
        F.transform(integers((4, 40)), "col32"),
        F.transform(integers((5, 40)), "colx"),
    )
    for call, cause in [
        (lambda: F.transform(a, "col64"), "col64"),
        (lambda: F.transform(a[0], "col32"), r"\(64,\)"),
        (lambda: F.transform(a, "row", state=((9, 40), "col32")), r"9 x 40.*\(4, 64\)"),
        (lambda: F.transform(a, "row", ld=[2]), "ld must list"),
        (lambda: F.igemmlt(b, a, sb, sa), "SA must be in col32 order"),
        (lambda: F.igemmlt(a, b, ((4, 39), "col32"), sb), r"\(4, 39\).*\(5, 40\)"),
        (lambda: F.igemmlt(a, b, a.int(), sa, sb, sa), r"shape \(4, 5\), but Sout has \(4, 40\)"),
        (lambda: F.igemmlt(a, b.to("meta"), sa, sb), "on meta"),
        (lambda: F.extract_outliers(b, sb, torch.tensor([40])), "idx holds 40"),
        (lambda: undo_layout(a, get_tile_inds("col_turing", "cpu")), "8 x 32 tiles"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    with pytest.raises(NotImplementedError, match="col64"):
        F.get_transform_buffer((4, 4), torch.int8, "cpu", "col64")
