"""Muon, held against PyTorch's."""

import copy

import pytest
import torch

from nybble import optim

from support import tiny_models
from support.numerics import relative_error
from support.training import flat, make_params, train

MATRICES = [(70, 65), (32, 200)]


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "momentum": 0.5}, {"adjust_lr_fn": "match_rms_adamw"}]
)
@pytest.mark.parametrize(("factory", "limit"), [(optim.Muon, 0.01), (optim.Muon8bit, 0.04)])
def test_it_takes_pytorchs_steps(layer_device, factory, limit, options):
    start = flat(make_params(shapes=MATRICES))
    found, expected = (
        train(kind(make_params(layer_device, shapes=MATRICES), lr=0.02, **options), 6) - start
        for kind in (factory, torch.optim.Muon)
    )
    assert relative_error(found, expected) < limit


@pytest.mark.parametrize("given", [lambda model: model, lambda model: model.named_parameters()])
def test_embeddings_heads_and_vectors_go_to_adamw(given):
    ours, tokens = tiny_models.llama(), tiny_models.tokens()
    theirs, start = copy.deepcopy(ours), flat(ours.parameters())
    hidden = [x for name, x in theirs.named_parameters() if name.endswith("proj.weight")]
    others = [x for name, x in theirs.named_parameters() if not name.endswith("proj.weight")]
    optimizers = (
        optim.Muon(given(ours), lr=0.02, adamw_lr=3e-3),
        torch.optim.Muon(hidden, lr=0.02),
        torch.optim.AdamW(others, lr=3e-3, weight_decay=0.1),
    )
    for model in (ours, theirs):
        model(tokens, labels=tokens).loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    assert relative_error(flat(ours.parameters()) - start, flat(theirs.parameters()) - start) < 0.03

    heir = optim.Muon8bit(given(ours))
    heir.load_torch_state_dicts(optimizers[1].state_dict(), optimizers[2].state_dict())
    for saved, optimizer in zip(heir.to_torch_state_dicts(), optimizers[1:], strict=True):
        for index, state in optimizer.state_dict()["state"].items():
            for key in state.keys() - {"step"}:
                assert relative_error(saved["state"][index][key], state[key]) < 0.05


def test_bare_tensors_get_a_warning_and_other_shapes_an_error():
    with pytest.warns(UserWarning, match="cannot tell embeddings"):
        optim.Muon8bit(make_params())
    with pytest.raises(ValueError, match=r"has shape \(300,\)"):
        optim.Muon8bit([{"params": make_params(), "use_muon": True}])
