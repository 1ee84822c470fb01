import pytest
import torch

import nybble.functional as F


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_quantiles_of_known_distributions(device, dtype):
    levels = torch.linspace(1 / 512, 511 / 512, 256)
    uniform = F.estimate_quantiles(torch.rand(1 << 18).to(device, dtype))
    torch.testing.assert_close(uniform.cpu(), levels, atol=4e-3, rtol=0)
    normal = F.estimate_quantiles(torch.randn(1 << 18).to(device, dtype))
    torch.testing.assert_close(normal.cpu(), torch.special.ndtri(levels), atol=5e-2, rtol=0)


def test_a_partial_chunk_counts_only_when_alone(device):
    values = torch.arange(256.0, device=device)
    assert torch.equal(F.estimate_quantiles(values.flip(0), offset=0), values)
    with_tail = torch.cat([torch.ones(4096), torch.full((4000,), 9.0)]).to(device)
    assert (F.estimate_quantiles(with_tail) == 1).all()


def test_fewer_quantiles_sit_in_the_middle_of_their_bins():
    quantiles = F.estimate_quantiles(torch.linspace(0, 1, 4096), num_quantiles=4)
    assert quantiles.tolist() == pytest.approx([0.125, 0.375, 0.625, 0.875], abs=1e-3)


def test_bad_arguments():
    with pytest.raises(NotImplementedError, match="256 values"):
        F.estimate_quantiles(torch.rand(255))
    with pytest.raises(NotImplementedError, match="num_quantiles"):
        F.estimate_quantiles(torch.rand(256), num_quantiles=257)
    with pytest.raises(ValueError, match="offset"):
        F.estimate_quantiles(torch.rand(256), offset=2.0)


def test_a_histogram_that_is_not_square(device):
    histogram = torch.ones(2, 5, device=device)
    rows, columns = (torch.tensor(item, device=device).int() for item in ([1, 0, 1], [4, 2, 4]))
    F.histogram_scatter_add_2d(
        histogram, rows, columns, torch.tensor([1.0, 2.0, 4.0], device=device)
    )
    assert histogram.tolist() == [[1, 1, 3, 1, 1], [1, 1, 1, 1, 6]]
    with pytest.raises(IndexError, match="index1 holds 4, outside 0 to 1"):
        F.histogram_scatter_add_2d(histogram, columns, rows, torch.ones(3, device=device))
    with pytest.raises(ValueError, match="index1 has 3 elements"):
        F.histogram_scatter_add_2d(histogram, rows, columns, torch.ones(4, device=device))
