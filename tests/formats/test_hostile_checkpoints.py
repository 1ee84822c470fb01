"""Whatever a checkpoint holds, it loads and works, or it is refused briefly and nothing changes."""

import copy
import json
import re

import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import nybble
import nybble.functional as F
from nybble import optim
from nybble.nn import Linear8bitLt
from nybble.utils import unpack_tensor_to_dict

from support.drawing import check_examples
from support.hostile import NUMBERS, damaged
from support.layers import FOUR_BIT, INT8, assert_same_state, run, snapshot
from support.training import make_params, train

pytestmark = pytest.mark.usefixtures("one_thread")
LONGEST_MESSAGE = 600


def as_blob(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def with_damaged_json(saved):
    for key in (key for key in saved if "bitsandbytes__" in key):
        settings = unpack_tensor_to_dict(saved[key])
        texts = {
            "deep": "[" * 3000,
            "deep and closed": '{"shape": ' + "[" * 900 + "]" * 900 + "}",
            "a megabyte": json.dumps(settings) + " " * 10**6,
            "many keys": json.dumps({str(number): 0 for number in range(300)}),
            "a tensor's key": json.dumps(settings | {"absmax": 1}),
        }
        for name in settings:
            texts[f"no {name}"] = json.dumps({k: v for k, v in settings.items() if k != name})
            for what, value in NUMBERS.items():
                texts[f"{name}: {what}"] = json.dumps(settings | {name: value})[:5000]
        for name, text in texts.items():
            yield f"JSON, {name}", saved | {key: as_blob(text.encode())}


def assert_survives(cases, attempt):
    """`attempt` returns the error that refused a case, or None if it loaded and worked."""
    faults, refused = [], 0
    for name, case in cases:
        try:
            error = attempt(case)
            assert len(str(error)) < LONGEST_MESSAGE, "the message is too long"
            refused += error is not None
        except Exception as fault:
            faults.append(f"{name[:100]} -> {type(fault).__name__}: {str(fault)[:100]}")
    assert not faults, "\n".join(faults)
    assert refused > 100


def read_and_decode(packed, entries):
    try:
        state = F.QuantState.from_dict(entries, "cpu")
    except (TypeError, ValueError) as error:
        return error
    if state.quant_type is not None:
        try:
            F.dequantize_4bit(packed, state)
        except ValueError as error:  # only now can the state be held against its codes
            return error
    return None


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("with_json", [False, True])
def test_the_reader_of_quantization_states(nested, with_json):
    packed, state = F.quantize_nf4(torch.randn(40, 96), compress_statistics=nested)
    saved = state.as_dict(packed=with_json)
    cases = [*damaged(saved), *with_damaged_json(saved), ("a number as key", saved | {1: 2})]
    assert_survives(cases, lambda entries: read_and_decode(packed, entries))


def test_any_bytes_in_place_of_the_json():
    packed, state = F.quantize_nf4(torch.randn(40, 96), compress_statistics=True)
    *_, (key, blob) = (saved := state.as_dict(packed=True)).items()

    def check(edits):
        data = bytearray(blob.tolist())
        for start, length, new in edits:
            data[start : start + length] = new
        assert len(str(read_and_decode(packed, saved | {key: as_blob(data)}))) < LONGEST_MESSAGE

    pieces = st.binary(max_size=3) | st.text('0123456789-e.,:[]{}"', max_size=6).map(str.encode)
    edit = st.tuples(st.integers(0, len(blob)), st.integers(0, 8), pieces)
    check_examples(check, st.lists(edit, min_size=1, max_size=3), count=300)


def is_meta(tensor):
    return tensor.is_meta


def int8_convolution():
    layer = nn.Conv1d(2, 40, 96)
    nybble.quantize_model(layer, "int8", convolutions=True)
    return layer


LAYERS = {
    **FOUR_BIT,
    **INT8,
    "trainable int8": lambda: Linear8bitLt(96, 40),
    "parametrized int8": int8_convolution,
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_loading_a_layer(kind, assign):
    source = LAYERS["int8" if kind == "trainable int8" else kind]
    saved, original = (
        nn.Sequential(source()).cpu().state_dict(),
        nn.Sequential(LAYERS[kind]()).cpu(),
    )
    before, model = snapshot(original), copy.deepcopy(original)

    def attempt(case):
        nonlocal model
        tried, model = model, None
        try:
            tried = tried or copy.deepcopy(original)
            # A stray or missing key is PyTorch's to report, which it does after loading the rest.
            tried.load_state_dict(case, strict=False, assign=assign)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            assert_same_state(tried.state_dict(), before)
            model = tried
            return error
        # As in any module, `assign` may leave parameters on meta, or a bias of another dtype.
        bias = case.get("0.bias", torch.ones(1))
        if not assign or (
            bias.dtype == torch.float32 and not any(map(is_meta, tried.parameters()))
        ):
            try:
                run(tried)
            except ValueError as error:  # floats that were taken as they are, and cannot be used
                assert re.search("NaN|float64|float8", str(error)), error  # noqa: PT017
        tried.state_dict()
        return None

    assert_survives([*damaged(saved), *with_damaged_json(saved)], attempt)


OPTIMIZERS = {
    "blockwise": (optim.AdamW8bit, optim.AdamW8bit),
    "per tensor": 2
    * (lambda params: optim.LAMB8bit(params, block_wise=False, percentile_clipping=5),),
    "stacked": (optim.AdEMAMix8bit, optim.AdEMAMix8bit),
    "float": 2 * (lambda params: optim.SGD32bit(params, 0.1, 0.9),),
    "pytorch": (torch.optim.AdamW, optim.AdamW8bit),
}


def assert_equal_trees(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key, value in expected.items():
            assert_equal_trees(actual[key], value)
    else:
        assert torch.equal(actual, expected) if torch.is_tensor(expected) else actual == expected


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_loading_an_optimizer(kind):
    source, optimizer = (make(make_params(shapes=[(70, 65)])) for make in OPTIMIZERS[kind])
    train(source, 1)
    optimizer.load_state_dict(source.state_dict())
    train(source, 1, 1)
    before = copy.deepcopy(optimizer.state_dict())

    def attempt(case):
        try:
            optimizer.load_state_dict(case)
        except ValueError as error:
            try:
                assert_equal_trees(optimizer.state_dict(), before)
            except AssertionError:
                optimizer.load_state_dict(before)
                raise
            return error
        try:
            optimizer.step()
            optimizer.state_dict()
        finally:
            optimizer.load_state_dict(before)
        return None

    assert_survives(damaged(source.state_dict()), attempt)
