import copy
import io
import json

import pytest
import torch

import nybble.functional as F
from nybble.utils import pack_dict_to_tensor, unpack_tensor_to_dict

BLOB = "quant_state.bitsandbytes__nf4"


@pytest.fixture
def state():
    return F.quantize_nf4(torch.randn(128, 64), compress_statistics=True)[1]


def test_the_stored_form(state):
    entries = state.as_dict(packed=True)
    assert list(entries) == ["absmax", "quant_map", "nested_absmax", "nested_quant_map", BLOB]
    assert bytes(entries[BLOB].tolist()).decode() == (
        '{"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [128, 64], '
        '"nested_blocksize": 256, "nested_dtype": "float32", '
        f'"nested_offset": {state.offset.item()}}}'
    )
    assert torch.equal(state.bitsandbytes__nf4, entries[BLOB])
    assert not hasattr(state, "bitsandbytes__fp4")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("prefix", ["", "model.layers.0.weight."])
def test_round_trip(state, packed, prefix):
    entries = {prefix + key: value for key, value in state.as_dict(packed).items()}
    keys = list(entries)
    assert F.QuantState.from_dict(entries, "cpu") == state
    assert list(entries) == keys


def test_an_8bit_state_round_trips_unpacked():
    state = F.quantize_blockwise(torch.randn(5000), blocksize=64, nested=True)[1]
    assert F.QuantState.from_dict(state.as_dict(), "cpu") == state


def test_it_loads_with_weights_only(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


def test_equality(state):
    other = copy.deepcopy(state)
    assert other == state
    other.state2.absmax += 1e-2
    assert other != state
    assert state != F.quantize_fp4(torch.randn(128, 64))[1]
    assert state != "a state"


def test_indexing(state):
    absmax, shape, dtype, blocksize, (offset, inner), quant_type = state
    assert (shape, dtype, blocksize, quant_type) == ((128, 64), torch.float32, 64, "nf4")
    assert absmax is state.absmax
    assert offset is state.offset
    assert inner is state.state2


def test_moving(state):
    assert all(tensor.is_meta for tensor in state.moved_to("meta").tensors())
    assert not any(tensor.is_meta for tensor in state.tensors())
    state.to("meta")
    assert [tensor.is_meta for tensor in state.tensors()] == [True] * 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [128, 65]}, "absmax has 128 elements"),
        ({"shape": [-128, -64]}, "shape"),
        ({"shape": "big"}, "shape"),
        ({"blocksize": 63}, "blocksize"),
        ({"dtype": "load"}, "dtype"),
        ({"quant_type": "fp4"}, "not the fp4 table"),
        ({"quant_type": "nf5"}, "nf5"),
        ({"nested_offset": "0"}, "nested_offset"),
        ({"colour": 1}, "colour"),
    ],
)
def test_settings_that_lie(state, change, cause):
    entries = state.as_dict(packed=True)
    entries[BLOB] = pack_dict_to_tensor(unpack_tensor_to_dict(entries[BLOB]) | change)
    with pytest.raises(ValueError, match=cause):
        F.QuantState.from_dict(entries, "cpu")


@pytest.mark.parametrize("key", ["absmax", "quant_map", "nested_absmax", "nested_quant_map", BLOB])
def test_a_missing_entry(state, key):
    entries = state.as_dict(packed=True)
    del entries[key]
    with pytest.raises(ValueError, match="lacks"):
        F.QuantState.from_dict(entries, "cpu")


@pytest.mark.parametrize("text", [b'{"a": ', b"\xff", json.dumps([1]).encode()])
def test_a_broken_blob(text):
    with pytest.raises(ValueError, match="JSON"):
        unpack_tensor_to_dict(torch.tensor(list(text), dtype=torch.uint8))
