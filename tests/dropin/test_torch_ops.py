"""`torch.ops.bitsandbytes`, and the other names that exist only in the stand-in."""

import os
from pathlib import Path

import pytest
import torch

import nybble
import nybble.functional as F

from support import bitsandbytes_ops as shared
from support.numerics import relative_error
from support.processes import run_python

NAMES = [name for name, _ in shared.calls("cpu")]
CASES = pytest.mark.parametrize("case", range(len(NAMES)), ids=NAMES)


@pytest.fixture(scope="module")
def original(tmp_path_factory, bnb):
    """The schemas and the results of the original, from a process of its own."""
    file, site = tmp_path_factory.mktemp("original") / "ops.pt", os.path.dirname(bnb.__path__[0])
    paths = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != site]
    paths.append(str(Path(shared.__file__).parents[1]))
    result = run_python("-m", shared.__name__, file, PYTHONPATH=os.pathsep.join(paths))
    assert result.returncode == 0, result.stderr
    return torch.load(file)


def test_the_schemas_are_those_of_the_original(original):
    assert shared.schemas() == original[0]
    assert {text.partition("::")[2].partition("(")[0] for text in original[0]} == set(NAMES)


@CASES
def test_the_results_are_those_of_the_original(original, layer_device, case):
    name, args = shared.calls(layer_device)[case]
    found, expected = shared.results(name, args), original[1][case]
    if name == "int8_double_quant":  # the original has no kernel on the CPU
        expected = F.int8_double_quant(args[0], threshold=args[1])
    elif name.startswith("gemv_4bit"):
        # With AVX512-BF16 the original's op takes only a layout of its own, so its decoding judges.
        decoding = max(index for index in range(case) if NAMES[index] == "dequantize_4bit")
        (weight,) = original[1][decoding]
        found, expected = found[-1:], [(args[0].cpu().float() @ weight.float().T).half()]
    elif name.endswith(".out"):  # the original has no kernel on the CPU
        found, expected = found[-1:], original[1][case - 1]
    elif name == "optimizer_update_32bit" and args[0] == "lars":
        # On the CPU, the original's `unorm_vec` gets the norm and not its square.
        found[-1] = found[-1].sqrt()
    for ours, theirs in zip(found, expected, strict=True):
        if ours is None or theirs is None:
            assert ours is theirs
            continue
        ours, theirs = ours.cpu(), theirs.cpu()
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.is_floating_point():
            assert not ours.numel() or relative_error(ours, theirs) < 1e-3
        else:  # a value on the edge between two codes may get either
            assert (ours != theirs).float().mean() < 0.02


@CASES
def test_opcheck(bnb, layer_device, case):
    name, args = shared.calls(layer_device)[case]
    torch.library.opcheck(shared.op_named(name), args)


@pytest.mark.parametrize("batch", [(3,), (2, 3)])
def test_outlier_columns_pass_between_ops_in_one_graph(bnb, batch):
    def product(x, CB, SCB):
        CA, SCA, columns = torch.ops.bitsandbytes.int8_vectorwise_quant(x, 6.0)
        return torch.ops.bitsandbytes.int8_mixed_scaled_mm(x, CA, CB, SCA, SCB, columns)[0]

    args = torch.randn(*batch, 64) * 3, *F.int8_vectorwise_quant(torch.randn(16, 64))[:2]
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(*args), product(*args))


def test_the_c_library_is_where_libraries_look(bnb):
    import bitsandbytes.backends
    from bitsandbytes.cextension import lib
    from bitsandbytes.functional import get_ptr

    assert lib is bitsandbytes.functional.lib is nybble.compat.c_library.lib
    assert get_ptr is nybble.compat.c_library.get_ptr
    assert get_ptr(None) is None
