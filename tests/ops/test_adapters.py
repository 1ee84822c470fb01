"""LoRA adapters and their gradients, against float64."""

import pytest
import torch
from torch.nn.functional import pad

from nybble import ops

from support.between import exact, randn
from support.products import HALF, assert_product, needs_nvidia

pytestmark = pytest.mark.not_on("cpu-portable", "cpu-avx512bw", "cpu-neon")


def check(device, dtype, rows, inputs, outputs, ranks, heights, starts, dropped):
    """Each step is checked on the results of the one before, so that no errors add up."""
    scales, x, grad = (
        (2.0, 0.25, -0.5)[: len(ranks)],
        *(randn(device, dtype, rows, size) for size in (inputs, outputs)),
    )
    downs = tuple(randn(device, dtype, rank, inputs).div(8).float() for rank in ranks)
    ups = tuple(
        randn(device, dtype, *shape).div(8).float() for shape in zip(heights, ranks, strict=True)
    )
    masks = tuple(randn(device, dtype, rows, inputs) > 0 if own else None for own in dropped)
    adapters, (out, grad_x) = (downs, ups, masks, starts, scales), map(torch.randn_like, (grad, x))
    expected, expected_x = exact(out), exact(grad_x)
    sizes, sizes_x = expected.abs(), expected_x.abs()

    low = ops.add_adapters(x, out, *adapters, False)
    grad_low = ops.add_adapters(grad, grad_x, *adapters, True)
    found = ops.adapter_gradients(x, low, grad, grad_low, *adapters)
    assert torch.equal(ops.add_adapters(x, None, *adapters, False), low)
    assert torch.equal(ops.add_adapters(grad, None, *adapters, True), grad_low)
    parts = zip(*adapters, low.split(ranks, 1), grad_low.split(ranks, 1), strict=True)
    for at, (down, up, mask, start, scale, own, pull) in enumerate(parts):
        kept, own_grad = x if mask is None else x * mask, grad[:, start : start + len(up)]
        assert_product(own, kept, down)
        assert_product(pull, own_grad, scale * up.T)
        assert_product(found[at].to(dtype), pull.T, kept.T)
        assert_product((found[len(ranks) + at] / scale).to(dtype), own_grad.T, own.T)
        term = pad(exact(own) @ exact(scale * up).T, (start, outputs - start - len(up)))
        term_x = exact(pull) @ exact(down) * (1 if mask is None else mask.cpu())
        expected, sizes = expected + term, sizes + term.abs()
        expected_x, sizes_x = expected_x + term_x, sizes_x + term_x.abs()
    # Each term may be rounded, and so may the sum after it.
    for result, wanted, size in (out, expected, sizes), (grad_x, expected_x, sizes_x):
        assert ((exact(result) - wanted).abs() <= 2 * torch.finfo(dtype).eps * size + 1e-5).all()


@pytest.mark.parametrize(
    ("dtype", "dropped"),
    [(torch.float32, (1, 0, 1)), (torch.bfloat16, (0, 0, 0)), (torch.float16, (0, 1, 1))],
)
def test_adapters_that_overlap_and_leave_gaps(device, dtype, dropped):
    check(device, dtype, 131, 600, 300, (3, 17, 2), (70, 139, 70), (0, 140, 0), dropped)


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize(
    ("rows", "rank", "dropped"), [(777, 16, 0), (130, 64, 1), (4100, 8, 1), (2100, 64, 0)]
)
def test_a_real_layer(rows, rank, dropped):
    heights = (4096, 1024, 1024), (0, 4096, 5120)
    check("cuda", HALF, rows, 4096, 6144, (rank,) * 3, *heights, (dropped,) * 3)


def test_operands_that_do_not_fit_are_refused():
    x, out = torch.ones(2, 64), torch.ones(2, 70)
    with pytest.raises(ValueError, match="does not lie within the 70 outputs"):
        ops.add_adapters(x, out, (x,), (x.T,), (None,), (7,), (1.0,), False)
    with pytest.raises(ValueError, match=r"A must have shape \(2, 70\)"):
        ops.add_adapters(x, out, (x,), (x.T,), (None,), (0,), (1.0,), True)
    with pytest.raises(ValueError, match=r"a mask must have shape \(2, 64\)"):
        ops.add_adapters(x, out, (x,), (x.T,), (out > 0,), (0,), (1.0,), False)
    with pytest.raises(ValueError, match=r"low must have shape \(2, 2\)"):
        ops.adapter_gradients(x, x, out, x, (x,), (x.T,), (None,), (0,), (1.0,))
