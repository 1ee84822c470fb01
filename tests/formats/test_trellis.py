import itertools

import pytest
import torch

from nybble import ops
from nybble.formats import trellis
from nybble.formats.weights.trellis import WIDTHS, Trellis2, Trellis3
from nybble.models.calibrate.gptq import InputStatistics

from support.numerics import relative_error

# The least error of any table for one Gaussian value at a time (Max, 1960).
BEST_TABLE = {2: 0.1175, 3: 0.03454, 4: 0.009497, 5: 0.002499, 6: 0.000644}


def round_trip(format, values):
    return ops.dequantize(format.quantize(values), torch.float32)


@pytest.mark.parametrize("format", WIDTHS)
def test_it_has_the_size_and_the_error_that_budgets_count_on(layer_device, format):
    values = torch.randn(128, 512).to(layer_device)
    assert sum(x.nbytes for x in format().quantize(values).tensors) == format.bytes_for(128, 512)
    error = float(relative_error(round_trip(format(), values), values)) ** 2
    assert error == pytest.approx(format.error, rel=0.04)
    assert error < 0.8 * BEST_TABLE[format.bits]


def test_no_path_that_differs_in_a_few_steps_is_nearer():
    values = torch.randn(1, 64)
    grid = Trellis2().grid(values)
    grid.fit(values)
    ranks = grid.round(values)
    wanted = grid.shifted(values, slice(None)) / grid.scales
    changes = torch.tensor([*itertools.product((0, 1), repeat=12)], dtype=torch.uint8)
    for start in (0, 30, 58):
        planes = trellis.planes_of(ranks, 2).repeat(len(changes), 1, 1)
        planes[:, :, start : start + 6] ^= changes.view(-1, 2, 6)
        errors = (trellis.level_of(trellis.ranks_of(planes), 2) - wanted).square().sum(1)
        assert errors[0] <= errors.min() * 1.001


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e30])
def test_outliers_spoil_only_their_own_blocks(size):
    values = torch.randn(64, 256) * size
    values[:, 7] *= 300
    found = round_trip(Trellis3(), values)
    assert relative_error(found[:, 64:] / size, values[:, 64:] / size) < 0.17
    assert relative_error(found[:, 7] / size, values[:, 7] / size) < 0.06


@pytest.mark.parametrize("columns", [64, 150])
def test_errors_cancel_within_a_block(layer_device, columns):
    values, x = torch.randn(96, columns).to(layer_device), torch.randn(500, columns)
    x[:, 5] *= 40
    x, grid = x.to(layer_device), Trellis3().grid(values)
    grid.fit(values)
    weight = grid.pack(InputStatistics(x, is_rotated=True).round(values, grid))
    fitted, plain = ops.dequantize(weight, torch.float32), round_trip(Trellis3(), values)
    errors = [relative_error(x @ found.T, x @ values.T) for found in (fitted, plain)]
    assert errors[0] < 0.55 * errors[1]


def test_another_blocksize_is_refused():
    with pytest.raises(ValueError, match="trellis3 takes only a blocksize of 64, got 128"):
        Trellis3.from_options(128, True, 0.0)
