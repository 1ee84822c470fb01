"""Both libraries go through the same random steps, and must then look and compute alike.

Where the original raises, or gets a wrong result, there is nothing to compare and the run ends.
"""

import copy
import os
import pickle
import random
import re
import warnings

import pytest
import torch
from torch import nn

import nybble

from support.layers import through_torch_save
from support.numerics import FLOATS, relative_error

SEEDS = range(25 * int(os.environ.get("NYBBLE_TEST_EXAMPLES", "1")))
ROWS, COLUMNS = 24, 128


def four_bit(nested, kind, storage=torch.uint8, compute=None):
    return lambda api: api.nn.Linear4bit(COLUMNS, ROWS, True, compute, nested, kind, storage)


def subclassed(api):
    class Subclass(api.nn.LinearNF4):
        def forward(self, x):
            return super().forward(x.clone())

        def __reduce_ex__(self, protocol):  # a local class cannot be pickled
            return object.__new__, (api.nn.LinearNF4,), vars(self)

    return Subclass(COLUMNS, ROWS, bias=False)


LAYERS = {
    "nf4": four_bit(True, "nf4"),
    "fp4": four_bit(False, "fp4", compute=torch.float32),
    "float storage": four_bit(True, "nf4", torch.bfloat16),
    "subclass": subclassed,
    "int8": lambda api: api.nn.Linear8bitLt(COLUMNS, ROWS, True, False, 6.0),
    "trained int8": lambda api: api.nn.Linear8bitLt(COLUMNS, ROWS),
    "nf4 embedding": lambda api: api.nn.EmbeddingNF4(ROWS, COLUMNS),
    "int8 embedding": lambda api: api.nn.Embedding8bit(ROWS, COLUMNS),
}


def call(layer):
    if isinstance(layer, nn.Embedding):
        return layer(torch.arange(ROWS))
    x = torch.randn(4, COLUMNS, generator=torch.Generator().manual_seed(0))
    return layer(x.requires_grad_(torch.is_grad_enabled()))


def with_weight(change):
    def step(layer):
        layer.weight = change(layer.weight)

    return step


def rebuilt(weight):
    """As accelerate and peft do it."""
    return type(weight)(weight.data, requires_grad=weight.requires_grad, **vars(weight))


def clear_state(layer):
    if getattr(layer, "quant_state", None) is not None:
        layer.weight.quant_state = None
        call(layer)


def move_and_cast(layer):
    # The original would not cast a weight that is trained in floats.
    is_trained = getattr(layer.weight, "has_fp16_weights", False)
    layer.to("cpu", None if is_trained else torch.float32)


def clone_data(layer):
    layer.weight.data = layer.weight.data.clone()


def reload(layer):
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), strict=False)


def train_step(layer):
    call(layer).sum().backward()
    layer.zero_grad()


STEPS = {
    "move": lambda layer: layer.to("cpu"),
    "cpu": lambda layer: layer.cpu(),
    "move and cast": move_and_cast,
    "half": lambda layer: layer.half(),
    "float": lambda layer: layer.float(),
    "to bfloat16": lambda layer: layer.to(torch.bfloat16),
    "eval": lambda layer: layer.eval(),
    "train": lambda layer: layer.train(),
    "freeze": lambda layer: layer.requires_grad_(False),
    "share": lambda layer: layer.share_memory(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "save": through_torch_save,
    "reload": reload,
    "copy weight": with_weight(copy.copy),
    "deepcopy weight": with_weight(copy.deepcopy),
    "save weight": with_weight(through_torch_save),
    "move weight": with_weight(lambda weight: weight.to("cpu")),
    "rebuild weight": with_weight(rebuilt),
    "split weight": with_weight(lambda weight: torch.split(weight, len(weight))[0]),
    "clone data": clone_data,
    "clear state": clear_state,
    "train step": train_step,
}


def outline(value):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    if hasattr(value, "state2"):
        names = "shape", "dtype", "blocksize", "quant_type", "nested", "absmax", "state2"
        return [outline(getattr(value, name)) for name in names]
    return value


def looks(layer):
    """What a program can see of a layer without running it."""
    weight = layer.weight
    names = ("requires_grad", "blocksize", "quant_type", "quant_storage")
    names += ("bnb_quantized", "quant_state", "has_fp16_weights")
    seen = {name: outline(getattr(weight, name, None)) for name in names}
    seen["nests"] = bool(getattr(weight, "compress_statistics", None))
    if isinstance(layer, nn.Linear):  # the original cannot save its embeddings
        # Its calls cast the bias in place, and the blob's length depends on the offset's digits.
        kept = (item for item in layer.state_dict().items() if not re.search("bias|__", item[0]))
        seen |= {key: outline(value) for key, value in kept}
    return seen | {"class": type(weight).__name__, "training": layer.training}


@torch.no_grad()
def result_of(layer):
    return call(copy.deepcopy(layer).eval().requires_grad_(False))  # a call may change the layer


def is_right(layer, dense):
    try:
        return relative_error(result_of(layer), result_of(dense)) < 0.2
    except Exception:
        return False


def compare(bnb, kind, seed):
    """Return how many steps were compared."""
    torch.manual_seed(seed)
    theirs, ours = LAYERS[kind](bnb), LAYERS[kind](nybble)
    theirs.support_avx512bf16_for_cpu = False  # or it repacks its weight in place on such CPUs
    is_table = isinstance(ours, nn.Embedding)
    dense = (
        nn.Embedding(ROWS, COLUMNS) if is_table else nn.Linear(COLUMNS, ROWS, ours.bias is not None)
    )
    for layer in (theirs, ours):
        layer.load_state_dict(dense.state_dict())
    names = random.Random(seed).choices(list(STEPS), k=6)
    names.insert(seed % 2, "move")
    for count, name in enumerate(names):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                theirs = STEPS[name](theirs) or theirs
                expected = looks(theirs)
                was_right = is_right(theirs, dense)
        except Exception:
            return count
        if type(theirs.weight) is nn.Parameter:  # the original has lost the class
            return count
        if not was_right and "move" in names[: count + 1]:
            return count
        ours = STEPS[name](ours) or ours
        story = f"{kind}, seed {seed}: {names[: count + 1]}"
        assert looks(ours) == expected, story
        if was_right:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = result_of(theirs)
            found = result_of(ours)
            assert found.shape == result.shape, story
            assert is_table or found.dtype == result.dtype, story  # our embeddings follow casts
            assert relative_error(found, result) < 0.015, story
    return len(names)


@pytest.mark.parametrize("kind", LAYERS)
def test_random_steps_leave_both_layers_alike(bnb, one_thread, kind):
    with torch.compiler.set_stance("force_eager"):
        compared = sum(compare(bnb, kind, seed) for seed in SEEDS)
    assert compared > len(SEEDS)


STATE_STEPS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": through_torch_save,
    "move": lambda state: state.to("cpu") and None,
    "as entries": lambda state: type(state).from_dict(state.as_dict(packed=True), "cpu"),
    "as settings": lambda state: type(state).from_dict(state.as_dict(), "cpu"),
    "as bfloat16": lambda state: setattr(state, "dtype", torch.bfloat16),
}


def test_random_steps_leave_both_states_alike(bnb, one_thread):
    for seed in SEEDS:
        pick = random.Random(seed).choice
        values = torch.randn(pick([(8, 256), (2, 4, 256), (512, 256)])).to(pick(FLOATS))
        options = {
            "blocksize": pick([64, 128, 256]),
            "compress_statistics": pick([False, True]),
            "quant_type": pick(["nf4", "fp4"]),
            "quant_storage": pick([torch.uint8, torch.bfloat16, torch.float32]),
        }
        names, seen = [pick(list(STATE_STEPS)) for _ in range(4)], []
        for api in (bnb.functional, nybble.functional):
            with torch.compiler.set_stance("force_eager"):
                packed, state = api.quantize_4bit(values, **options)
                for name in names:
                    state = STATE_STEPS[name](state) or state
                decoded = api.dequantize_4bit(packed, state)
            entries = {key: outline(value) for key, value in state.as_dict().items()}
            entries["nested_offset"] = round(entries.get("nested_offset", 0), 3)
            seen.append(([*map(outline, (packed, state, decoded)), entries], decoded))
        (their_looks, theirs), (our_looks, ours) = seen
        assert our_looks == their_looks, (seed, names)
        assert relative_error(ours, theirs) < 5e-3, (seed, names)


def reloaded(optimizer):
    fresh = type(optimizer)([{"params": group["params"]} for group in optimizer.param_groups])
    fresh.load_state_dict(through_torch_save(optimizer.state_dict()))
    return fresh


OPTIMIZER_STEPS = {
    "nothing": lambda optimizer: None,
    "reload": reloaded,
    "halve lr": lambda item: item.param_groups[0].update(lr=item.param_groups[0]["lr"] / 2),
    "decay": lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.3),
    "no gradient": lambda optimizer: setattr(optimizer.param_groups[0]["params"][0], "grad", None),
}


@pytest.mark.parametrize("name", ["AdamW32bit", "AdamW8bit", "Lion", "AdEMAMix8bit"])
def test_random_steps_leave_both_optimizers_alike(bnb, one_thread, name):
    for seed in SEEDS[::5]:
        names, seen = random.Random(seed).choices(list(OPTIMIZER_STEPS), k=6), []
        for api in (bnb, nybble):
            torch.manual_seed(seed)
            params = [nn.Parameter(torch.randn(shape)) for shape in ((64, 64), (10,))]
            start = torch.cat([param.detach().flatten() for param in params])
            optimizer = getattr(api.optim, name)(params, lr=0.01)
            for step in names:
                for param in params:
                    param.grad = torch.randn_like(param)
                optimizer = OPTIMIZER_STEPS[step](optimizer) or optimizer
                optimizer.step()
            states = [optimizer.state[param] for param in params]
            outlines = [{key: outline(item) for key, item in state.items()} for state in states]
            seen.append((outlines, torch.cat([item.detach().flatten() for item in params]) - start))
        (their_looks, theirs), (our_looks, ours) = seen
        assert our_looks == their_looks, (seed, names)
        assert relative_error(ours, theirs) < (0.01 if "8bit" in name else 1e-4), (seed, names)
