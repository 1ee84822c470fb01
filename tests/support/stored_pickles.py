"""Whole models as pickles. Run as a module on a release, this writes that release's fixture."""

import sys

import torch
from torch import nn

import nybble
from nybble.nn.parametrize import replace_parameter_4bit


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(2, 64, 64) / 8)

    def forward(self, x):
        return x @ self.stack[0] + nn.functional.linear(x, self.stack[1])


class Network(nn.Module):
    """One of each kind of weight that `quantize_model` knows, with a tied table and head."""

    def __init__(self):
        super().__init__()
        self.table, self.twin = nn.Embedding(16, 64), nn.Embedding(16, 64)
        self.linear, self.experts = nn.Linear(64, 64), Experts()
        self.convolution, self.lm_head = nn.Conv1d(64, 64, 1), nn.Linear(64, 16, bias=False)
        self.lm_head.weight = self.twin.weight = self.table.weight

    def forward(self, tokens):
        hidden = self.experts(self.linear(self.table(tokens) + self.twin(tokens)))
        return self.lm_head(self.convolution(hidden.T).T)


def models():
    for quant in ("nf4", "int8"):
        model, kinds = Network(), ("embeddings", "convolutions", "experts")
        nybble.quantize_model(model, quant, method="absmax", **dict.fromkeys(kinds, True))
        yield quant, model
    parametrized = nn.Linear(64, 8)
    replace_parameter_4bit(parametrized, "weight", compress_statistics=True)
    layers = nybble.nn.LinearFP4(64, 64), nybble.nn.Linear8bitLt(64, 64), parametrized
    yield "unmoved", nn.Sequential(nybble.nn.EmbeddingNF4(16, 64), *layers)


TOKENS = torch.tensor([3, 15, 0])

if __name__ == "__main__":
    import copy

    from support import stored_pickles  # so that the pickle names this module

    torch.manual_seed(0)
    found = dict(stored_pickles.models())
    saved = {
        name: (model, copy.deepcopy(model)(TOKENS).detach(), copy.deepcopy(model).state_dict())
        for name, model in found.items()
    }
    torch.save(saved, sys.argv[1])
