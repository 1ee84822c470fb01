"""A PyTorch whose private APIs have changed costs speed and a warning, and nothing else."""

import pytest
import torch

from nybble.internals import checked, pytorch

from support.processes import run_python

# nybble finds stand-ins that misbehave while it is imported. PyTorch itself needs the real ones.
WITHOUT_PRIVATE_APIS = """
import contextlib, copy, warnings
from unittest import mock
import torch, torch._dynamo

PATHS = '''_C._is_any_autocast_enabled _C._get_tracing_state _C._dynamo.guards.TensorGuards
_C._nn._parse_to _has_compatible_shallow_copy_type _disable_dynamo _foreach_copy_
_C._accelerator_getDeviceIndex Tensor._make_wrapper_subclass Tensor._make_subclass
_C.DisableTorchFunctionSubclass'''.split()
with contextlib.ExitStack() as stack:
    caught = stack.enter_context(warnings.catch_warnings(record=True))
    warnings.simplefilter("always")
    for path in PATHS:
        stack.enter_context(mock.patch(f"torch.{path}", None))
    import nybble
messages = [str(item.message) for item in caught if "nybble cannot use" in str(item.message)]
assert len(set(messages)) == len(messages) == len(PATHS), messages

warnings.simplefilter("error")
from support.stored_pickles import TOKENS
saved = torch.load("tests/fixtures/pickled-models.pt", weights_only=False)
for name, (model, expected, _) in saved.items():
    # Decoded int8 experts do not round their input.
    limit = expected.abs().max() * (0.02 if name == "int8" else 1e-5)
    model = copy.deepcopy(model).to("cpu", torch.float32)
    for _ in range(2):
        torch.testing.assert_close(model(TOKENS), expected, rtol=0, atol=limit)

nybble.internals.pytorch._bare_allocator = lambda kind: None
layer, x = nybble.nn.LinearNF4(64, 64).to("cpu"), torch.randn(64, 64, requires_grad=True)
weight = nybble.functional.dequantize_4bit(layer.weight, layer.quant_state)
for values in (x, x.T, x):
    torch.testing.assert_close(layer(values), values @ weight.T + layer.bias)
layer(x).sum().backward()
torch.testing.assert_close(x.grad, weight.sum(0).expand(64, 64))
with torch.autocast("cpu", torch.bfloat16):
    assert nybble.matmul_4bit(x, layer.weight, layer.quant_state).dtype == torch.bfloat16
"""


def test_nybble_works_without_private_apis(pytestconfig, monkeypatch, float_products):
    monkeypatch.chdir(pytestconfig.rootpath)
    result = run_python("-c", f"import sys; sys.path.append('tests')\n{WITHOUT_PRIVATE_APIS}")
    assert result.returncode == 0, result.stderr


def test_a_failed_check_names_the_api_and_the_cause():
    with pytest.warns(RuntimeWarning, match="cannot use torch._gone.*AttributeError"):
        assert checked("torch._gone", lambda: torch._gone, "public") == "public"


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        (("cpu",), {}),
        ((torch.half,), {}),
        (("meta", torch.half, True), {}),
        ((torch.zeros(1, dtype=torch.int8),), {}),
        ((), {"device": torch.device("cpu"), "non_blocking": True}),
        ((None, torch.bfloat16), {}),
        (("cpu", None, False), {}),
    ],
)
def test_the_public_way_reads_the_arguments_of_to_alike(args, kwargs):
    assert pytorch._public_parse_to(*args, **kwargs) == pytorch.parse_to(*args, **kwargs)


@pytest.mark.parametrize("is_private", [True, False])
def test_guards_see_all_but_address_and_values(monkeypatch, is_private):
    assert pytorch._make_guards is not None
    if not is_private:
        monkeypatch.setattr(pytorch, "_make_guards", None)
    x = torch.zeros(4, 4)
    matches = pytorch.guards([x])
    assert matches(torch.ones(4, 4))
    for other in (x.T, x[:2], x.half(), x.to("meta"), x.to_sparse(), torch._neg_view(x), None):
        assert not matches(other)
