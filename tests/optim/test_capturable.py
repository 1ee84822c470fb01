"""Steps that read nothing from the device."""

from functools import partial

import pytest
import torch

from nybble import optim

from support.numerics import relative_error
from support.training import flat, make_params, set_gradients, train

MATRICES = [(70, 65), (9, 11)]
CASES = {
    "adamw": optim.AdamW8bit,
    "ademamix": partial(optim.AdEMAMix, t_alpha=3, t_beta3=3),
    "sgd": partial(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "limits": partial(optim.LAMB8bit, block_wise=False, percentile_clipping=50),
    "adagrad": partial(optim.Adagrad, lr_decay=0.5),
    "muon": optim.Muon8bit,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_it_steps_as_usual_under_a_scale_and_skips_on_a_flag(device, name):
    usual = CASES[name](make_params(device, shapes=MATRICES), lr=0.01)
    params, rate = make_params(device, shapes=MATRICES), torch.zeros((), device=device)
    optimizer, start = CASES[name](params, lr=rate, capturable=True), flat(params)
    optimizer.grad_scale = torch.tensor(1024.0, device=device)
    for step in range(4):
        usual.param_groups[0]["lr"] = rate.fill_(2.0 ** (-5 - step)).item()
        for factor, flag in ((torch.inf, 1.0), (1024, 0.0)):
            set_gradients(params, step)
            for param in params:
                param.grad *= factor
            optimizer.found_inf = torch.tensor(flag, device=device)
            optimizer.step()
        expected = train(usual, 1, step)
    assert relative_error(flat(params) - start, expected - start) < 2e-4
    assert optimizer.state[params[0]]["step"] == 4


def test_a_gradient_scaler_leaves_the_overflow_to_the_step(layer_device):
    (param,), scaler = (
        make_params(layer_device, shapes=[(5000,)]),
        torch.amp.GradScaler(layer_device.type),
    )
    optimizer, start = optim.AdamW4bit([param], 0.5, weight_decay=0, capturable=True), flat([param])
    for factor, moved in ((1e36, 0.0), (1.0, -0.5)):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(flat([param]), start + moved, rtol=0, atol=1e-5)
    assert scaler.get_scale() == 2**15


def pair(device):
    rates = [torch.tensor(0.01, device=device) for _ in range(2)]
    return [optim.AdamW4bit(make_params(device), rate, capturable=True) for rate in rates]


def test_a_step_compiles_once_into_one_graph(layer_device):
    (eager, compiled), graphs = pair(layer_device), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    step = torch.compile(lambda: compiled.step(), fullgraph=True, backend=backend)
    for number in range(3):
        set_gradients(params := compiled.param_groups[0]["params"], number)
        step()
        assert torch.equal(flat(params), train(eager, 1, number))
        for optimizer in (eager, compiled):
            optimizer.param_groups[0]["lr"].mul_(2)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_rate_and_counts_the_steps():
    eager, captured = pair("cuda")
    params, graph = captured.param_groups[0]["params"], torch.cuda.CUDAGraph()
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # SYCL must have run on the stream that is captured
        train(eager, 1), train(captured, 1)
    with torch.cuda.graph(graph, stream=stream):
        captured.step()
    for number in range(1, 4):
        for optimizer in (eager, captured):
            optimizer.param_groups[0]["lr"].mul_(2)
        expected = train(eager, 1, number)
        for param, twin in zip(params, eager.param_groups[0]["params"], strict=True):
            param.grad.copy_(twin.grad)
        graph.replay()
        assert torch.equal(flat(params), expected)
