"""The SYCL kernel that quantizes whole tiles. Other tests have such values in small tensors."""

import pytest
import torch

import nybble.functional as F
from nybble.formats.scales import BLOCKSIZES

from support.numerics import assert_same_bits, on_reference

pytestmark = [pytest.mark.sycl, pytest.mark.not_on("sycl-cpu")]
TILE = 4096


@pytest.mark.parametrize("blocksize", BLOCKSIZES)
@pytest.mark.parametrize("kind", ["nf4", "fp4", "blockwise"])
def test_ties_and_extremes(device, kind, blocksize):
    entries = (F.create_dynamic_map() if kind == "blockwise" else F.get_4bit_type(kind)).unique()
    ties = (entries[1:] + entries[:-1]).cpu() / 2
    near = torch.cat([ties, *(ties.nextafter(torch.tensor(end)) for end in (-2.0, 2.0))])
    on_ties = torch.cat([near, torch.tensor([0.0, -0.0, 1e-30, -1e-30])]).repeat(TILE)[:TILE]
    on_ties[::32] = 1
    sizes = torch.tensor([0, 1e-41, 1e-30, 1, 3e38], dtype=torch.float64)
    noise = ((torch.rand(len(sizes), TILE) * 2 - 1) * sizes[:, None]).float().flatten()
    spoiled = torch.randn(2, TILE)
    spoiled[:, 77] = torch.tensor([torch.nan, -torch.inf])
    values = torch.cat([spoiled.flatten(), on_ties, noise, torch.randn(100)]).to(device)

    quantize = getattr(F, f"quantize_{kind}")
    codes, state = quantize(values, blocksize=blocksize)
    expected, expected_state = on_reference(quantize, values, blocksize=blocksize)
    torch.testing.assert_close(state.absmax, expected_state.absmax, rtol=0, atol=0, equal_nan=True)
    per_byte = 1 if kind == "blockwise" else 2
    is_finite = state.absmax.isfinite().repeat_interleave(blocksize // per_byte)[: codes.numel()]
    assert_same_bits(codes.flatten()[is_finite], expected.flatten()[is_finite])
