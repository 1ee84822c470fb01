"""DDP, FSDP2 and distributed checkpoints, on real ranks."""

from functools import partial

import pytest
import torch

from nybble import optim

from support import numerics
from support.parallel_training import accelerated, dense, muon, outputs_under_ddp, qlora, train
from support.ranks import Ranks

ADAMW = partial(optim.AdamW8bit, lr=2e-3, min_8bit_size=100)
OPTIMIZERS = {
    "adamw": ADAMW,
    "ademamix": partial(optim.AdEMAMix8bit, lr=1e-3, min_8bit_size=100),
    "lamb-per-tensor": partial(optim.LAMB8bit, lr=5e-3, max_unorm=2.0, block_wise=False),
}
OTHERS = {
    "4 bits": partial(optim.AdamW4bit, lr=2e-3, min_8bit_size=100, step_in_backward=True),
    "muon": muon,
}


def pool(size):
    @pytest.fixture(scope="module")
    def started(tmp_path_factory):
        ranks = Ranks(size, tmp_path_factory.mktemp("ranks") / "store")
        yield ranks
        ranks.close()

    return started


two, three = pool(2), pool(3)


def relative_error(actual, expected):
    return numerics.relative_error(torch.from_numpy(actual), torch.from_numpy(expected))


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_ranks_follow_one_process(two, engine, name):
    expected, _, _ = train(None, dense, OPTIMIZERS[name], 12)
    (losses, first, _), (_, second, _) = two.run(train, engine, dense, OPTIMIZERS[name], 12)
    assert expected[-1] < 0.5 * expected[0]
    # A shard's blocks may start elsewhere, and then its 8-bit state rounds differently.
    assert relative_error(losses, expected) < (
        5e-3 if engine == "fsdp" and "per-" not in name else 2e-4
    )
    assert (first == second).all()


@pytest.mark.parametrize(("name", "limit"), [("4 bits", 0.25), ("muon", 0.04)])
def test_shards_of_4_bits_and_of_muon_resume_and_reshard(two, three, name, limit, tmp_path):
    run = partial(train, "fsdp", dense, OTHERS[name])
    (losses, expected, _), _ = two.run(run, 6)
    assert relative_error(losses, train(None, dense, OTHERS[name], 6)[0]) < 0.05
    assert losses[-1] < 0.8 * losses[0]
    (_, before, _), _ = two.run(run, 3, save=tmp_path)
    assert (two.run(run, 3, seed=5, load=tmp_path)[0][1] == expected).all()
    (_, found, _), *_ = three.run(run, 3, seed=5, load=tmp_path)
    assert relative_error(found - before, expected - before) < limit


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(optim.LARS, lr=1.0, momentum=0.9, max_unorm=0.05),
        partial(optim.SGD, lr=0.3, percentile_clipping=0),
    ],
    ids=["trust", "clipping"],
)
def test_limits_use_the_norms_of_whole_tensors(two, optimizer):
    unlimited = partial(optimizer, max_unorm=0, percentile_clipping=100, lr=0.3)
    expected, other = (train(None, dense, item, 6)[1] for item in (optimizer, unlimited))
    (_, found, _), _ = two.run(train, "fsdp", dense, optimizer, 6)
    assert relative_error(found, expected) < 1e-5
    assert not relative_error(other, expected) < 1e-2


def test_ranks_with_different_seeds_round_alike(two):
    optimizer = partial(ADAMW, lr=1e-5, stochastic_rounding=True)
    model = partial(dense, torch.bfloat16)
    (_, first, _), (_, second, _) = two.run(train, "ddp", model, optimizer, 3)
    assert (first == second).all()
    assert 0.02 < (first != train(None, model, partial(ADAMW, lr=0), 1)[1]).mean() < 0.5


@pytest.mark.parametrize(
    ("format", "storage"), [("nf4", torch.float32), ("nf4", torch.uint8), ("int8", torch.uint8)]
)
def test_qlora_shards_the_quantized_weights(two, format, storage):
    if storage == torch.uint8 and torch.__version__ < "2.13":
        pytest.skip("the FSDP2 of PyTorch 2.11 shards only floats")
    model = partial(qlora, storage, format=format)
    expected, _, size = train(None, model, ADAMW, 8)
    (losses, _, first), (_, _, second) = two.run(train, "fsdp", model, ADAMW, 8)
    assert expected[-1] < expected[0] - 0.1
    assert relative_error(losses, expected) < 1e-4
    assert first == second == size / 2


@pytest.mark.parametrize(
    "format", ["nf4", pytest.param("int8", marks=pytest.mark.needs(torch.__version__ >= "2.13"))]
)
def test_mixed_precision_takes_codes_of_its_own_dtype_or_integers(two, format):
    model = partial(qlora, torch.bfloat16, torch.bfloat16, format)
    (losses, _, _), _ = two.run(train, "fsdp", model, ADAMW, 8, param_dtype=torch.bfloat16)
    assert relative_error(losses, train(None, model, ADAMW, 8)[0]) < 2e-3
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("engine", ["ddp", "ddp-searching", "fsdp"])
@pytest.mark.parametrize("options", [{}, {"checkpointed": True, "reads_logits": True}], ids=len)
def test_an_accelerated_model_trains_alike_on_two_ranks(two, engine, options):
    expected, _, _ = train(None, qlora, ADAMW, 3)
    model = partial(accelerated, qlora, **options)
    (losses, first, _), (_, second, _) = two.run(train, engine, model, ADAMW, 3)
    assert relative_error(losses[0] - losses, expected[0] - expected) < 2e-3
    assert (first == second).all()


@pytest.mark.parametrize("format", ["nf4", "int8", "int4"])
def test_ddp_copies_the_scales_with_the_codes(two, format):
    (expected, first), (other, second) = two.run(outputs_under_ddp, format)
    assert (first == expected).all()
    assert (second == expected).all()
    assert (other != expected).any()


def test_mixed_precision_that_would_cast_the_codes_is_refused(two):
    with pytest.raises(RuntimeError, match=r"cast from torch\.float32 to torch\.bfloat16"):
        two.run(train, "fsdp", qlora, ADAMW, 1, param_dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("engine", "model", "name"),
    [
        *(("fsdp", dense, name) for name in OPTIMIZERS),
        ("fsdp", qlora, "adamw"),
        ("ddp", qlora, "adamw"),
        pytest.param(
            *("fsdp", partial(qlora, torch.uint8, format="int8"), "adamw"),
            marks=pytest.mark.needs(torch.__version__ >= "2.13"),
        ),
    ],
)
def test_a_checkpoint_resumes_bit_for_bit(two, tmp_path, engine, model, name):
    is_flat = name == "ademamix"
    run = partial(
        two.run, train, engine, model, OPTIMIZERS[name], flatten_optimizer_state_dict=is_flat
    )
    (losses, expected, _), _ = run(6)
    run(3, save=tmp_path)
    (later, found, _), _ = run(3, seed=5, load=tmp_path)
    assert (later == losses[3:]).all()
    assert (found == expected).all()


@pytest.mark.parametrize(
    ("model", "name"), [(dense, "ademamix"), (dense, "lamb-per-tensor"), (qlora, "adamw")]
)
def test_a_checkpoint_is_resharded_for_three_ranks(two, three, tmp_path, model, name):
    (_, before, _), _ = two.run(train, "fsdp", model, OPTIMIZERS[name], 3, save=tmp_path)
    (_, expected, _), _ = two.run(train, "fsdp", model, OPTIMIZERS[name], 6)
    (_, found, _), *_ = three.run(train, "fsdp", model, OPTIMIZERS[name], 3, seed=5, load=tmp_path)
    assert relative_error(found - before, expected - before) < 0.04
