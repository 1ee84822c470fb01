import functools
import sys

import pytest
import torch
from torch import nn

import nybble
from nybble import utils

from support import tiny_models
from support.numerics import relative_error


def test_finding_outlier_dimensions():
    weight = torch.randn(200, 300)
    weight[:, 7] *= 20
    weight[:, 250] *= 10
    assert utils.find_outlier_dims(weight).tolist() == [7, 250]
    assert utils.find_outlier_dims(weight.T, reduction_dim=1, topk=1).tolist() == [7]
    assert len(utils.find_outlier_dims(weight, topk=5, rdm=True).unique()) == 5


def test_an_outlier_aware_layer_learns_its_features_from_the_tracer():
    class Rounded(nybble.nn.OutlierAwareLinear):
        def quantize_weight(self, w, outlier_idx):
            return w.round().index_copy(1, outlier_idx, w[:, outlier_idx])

        def forward_with_outliers(self, x, outlier_idx):
            return nn.functional.linear(x, self.weight)

    layer, x = Rounded(64, 8), torch.randn(30, 64)
    x[4, 9] = 50
    expected = x[:, 9:10] @ layer.weight.data[:, 9:10].T
    with pytest.raises(RuntimeError, match="initialize"):
        layer(x)
    tracer = utils.OutlierTracer.get_instance()
    tracer.initialize(layer)
    assert torch.equal(layer(x), expected)
    assert tracer.get_outliers(layer.weight).tolist() == [9]


def test_the_pooler_keeps_to_the_first_width():
    pooler = nybble.GlobalOutlierPooler.get_instance()
    pooler.initialize()
    for columns, width in (([9, 2], 64), ([100], 256), ([2, 5], 64)):
        pooler.add_outliers(torch.tensor(columns), width)
    assert nybble.GlobalOutlierPooler.get_instance().get_current_outlier_idx().tolist() == [2, 5, 9]


@pytest.mark.parametrize(
    ("replacement", "limit"),
    [
        (nybble.nn.LinearNF4, 0.2),
        (functools.partial(nybble.nn.Linear8bitLt, has_fp16_weights=False), 0.02),
    ],
)
def test_replacing_linear_layers(replacement, limit):
    model, tokens = tiny_models.llama(), tiny_models.tokens()
    expected = model(tokens).logits
    assert utils.replace_linear(model, replacement, copy_weights=True) is model
    assert [name for name, module in model.named_modules() if type(module) is nn.Linear] == [
        "lm_head"
    ]
    assert 0 < relative_error(model(tokens).logits, expected) < limit


def test_running_a_command():
    script = "import sys; print('a b'); print('c', file=sys.stderr)"
    assert utils.execute_and_return(f'{sys.executable} -c "{script}"') == ("a b", "c")
