"""The integer functions that bitsandbytes has dropped."""

import itertools

import pytest
import torch

import nybble
import nybble.functional as F

from support.numerics import relative_error


def codes(*shape, device):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((9, 70), (70, 5)), ((3, 9, 70), (70, 5)), ((3, 9, 70), (3, 70, 5))]
)
def test_igemm(device, a_shape, b_shape):
    a, b = codes(*a_shape, device=device), codes(*b_shape, device=device)
    expected = (a.double() @ b.double()).int()
    for flags in itertools.product([False, True], repeat=2):
        operands = [
            item.mT.contiguous() if flag else item for item, flag in zip((a, b), flags, strict=True)
        ]
        assert F.check_matmul(*operands, None, *flags) == expected.shape
        assert torch.equal(F.igemm(*operands, None, *flags), expected)
    if b.dim() == 3:
        assert torch.equal(F.batched_igemm(a, b), expected)


def test_igemm_sums_over_batch_and_sequence(device):
    a, b = codes(3, 9, 7, device=device), codes(3, 9, 5, device=device)
    out = F.igemm(a, b, torch.empty(7, 5, dtype=torch.int32, device=device))
    assert torch.equal(out, torch.einsum("bsi,bso->io", a.double(), b.double()).int())


def test_igemm_names_mistakes():
    a = codes(3, 4, device="cpu")
    with pytest.raises(ValueError, match=r"\(3, 4\) by B of shape \(3, 4\)"):
        F.igemm(a, a)
    with pytest.raises(TypeError, match="float32"):
        F.igemm(a, a.T.float())
    with pytest.raises(ValueError, match=r"out must have shape \(3, 3\)"):
        F.igemm(a, a.T, a.int())
    with pytest.raises(ValueError, match="three dimensions"):
        F.batched_igemm(a, a.T)


def test_row_and_column_statistics(device):
    x = torch.randn(20, 300).half().to(device)
    x[0, 0] = x[0, 1] = x[17, 299] = 9
    floor = torch.full((20,), 3.0, device=device)
    rows, columns, counts = F.get_colrow_absmax(x, row_stats=floor, threshold=6.0)
    inliers = (x.abs() * (x < 6)).float()
    assert rows is floor
    assert torch.equal(rows, inliers.amax(dim=1).clamp(min=3))
    assert torch.equal(columns, inliers.amax(dim=0))
    expected = torch.zeros(32 * 2 + 1, dtype=torch.int32)
    expected[1], expected[1 + 16 * (1 * 2 + 1) + 1] = 2, 1
    assert torch.equal(counts.cpu(), expected.cumsum(0).int())
    assert F.get_colrow_absmax(x)[2] is None


def test_double_quant(device):
    x = torch.tensor([[1, -2, 8], [-9, 0.5, 4]], dtype=torch.float16, device=device)
    by_row, by_column, rows, columns, sparse = F.double_quant(x, threshold=6.0)
    assert (by_row.tolist(), by_column.tolist()) == (
        [[64, -127, 0], [0, 16, 127]],
        [[127, -127, 0], [0, 32, 127]],
    )
    assert (rows.tolist(), columns.tolist()) == ([2, 4], [1, 2, 4])
    assert (sparse.rowidx.tolist(), sparse.colidx.tolist(), sparse.values.tolist()) == (
        [0, 1],
        [2, 0],
        [8, -9],
    )
    assert F.double_quant(x, columns, rows * 2, out_row=by_row)[0] is by_row
    assert by_row.tolist() == [[32, -64, 127], [-127, 8, 64]]
    assert F.double_quant(x, threshold=10.0)[4] is None


@pytest.mark.parametrize(
    ("quant_type", "limit"),
    [
        *(
            (name, 0.015)
            for name in (
                "linear",
                "vector",
                "row",
                "zeropoint",
                "row-zeropoint",
                "vector-zeropoint",
            )
        ),
        ("truncated-vector", 0.2),
    ],
)
def test_vectorwise_types(quant_type, limit):
    a, b = torch.randn(12, 64), torch.randn(64, 9)
    original = a.clone()
    qa, sa = F.vectorwise_quant(a, 1, quant_type)
    if quant_type == "vector-zeropoint":
        qb, sb = F.vectorwise_quant(b.T, 1, quant_type)
        qb = qb.T
    else:
        qb, sb = F.vectorwise_quant(b, 0, quant_type)
    assert torch.equal(a, original)
    assert qa.dtype == (torch.float32 if "zeropoint" in quant_type else torch.int8)
    assert limit / 5 < relative_error(F.vectorwise_dequant(qa, sa, quant_type), a) < limit
    product = F.vectorwise_mm_dequant(qa.float() @ qb.float(), sa, sb, torch.float32, quant_type)
    assert relative_error(product, a @ b) < limit * 1.4
    assert (F.vectorwise_quant(torch.zeros(2, 2), 1, quant_type)[0] == 0).all()


def test_min_max():
    a, b = torch.rand(12, 64) + 1, torch.randn(9, 64)
    lowest, half_range = a.amin(1, True), (a.amax(1, True) - a.amin(1, True)) / 2
    qa = (127 * (a - lowest - half_range) / half_range).round().char()
    qb, sb = F.vectorwise_quant(b, 1)
    result = F.dequant_min_max(F.igemm(qa, qb.T), a, b, (lowest, half_range), sb, torch.float32)
    assert relative_error(result, a @ b.T) < 0.005
    with pytest.raises(ValueError, match="min-max"):
        F.vectorwise_quant(a, quant_type="min-max")


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((9, 70), (70, 15)), ((3, 9, 70), (70, 15)), ((3, 9, 70), (3, 70, 15))]
)
@pytest.mark.parametrize("precision", [None, [16, 8, 8], [8, 16, 8], [8, 8, 32]])
def test_matmul_cublas(layer_device, a_shape, b_shape, precision):
    a, b = (torch.randn(shape).to(layer_device).requires_grad_() for shape in (a_shape, b_shape))
    upstream = torch.randn_like(a @ b)
    results = [nybble.matmul_cublas(a, b, precision=precision), a @ b]
    ours, exact = ([out, *torch.autograd.grad(out, (b, a), upstream)] for out in results)
    for bits, *pair in zip(precision or [8] * 3, ours, exact, strict=True):
        assert 1e-3 < relative_error(*pair) < 0.012 if bits == 8 else relative_error(*pair) < 1e-6
    assert nybble.mm_cublas is nybble.bmm_cublas is nybble.matmul_cublas


def test_device_plumbing(layer_device):
    here = torch.ones(2, device=layer_device)
    assert F.is_on_gpu([here, None]) == (layer_device.type == "cuda")
    with pytest.raises(RuntimeError, match=r"\(3,\) on meta"):
        F.is_on_gpu([here, torch.ones(3, device="meta")])
    previous = F.pre_call(layer_device)
    F.post_call(previous)
    assert previous == (layer_device if layer_device.type == "cuda" else None)
