"""One training run, for a single process or for each rank of DDP or FSDP2."""

from types import SimpleNamespace

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import nybble

from support import tiny_models


def dense(dtype=torch.float32):
    """Its rows split evenly, unevenly and across blocks; the last layer leaves a rank nothing."""
    sizes = [(32, 256), (256, 67), (67, 101), (101, 1)]
    layers = [part for size in sizes for part in (torch.nn.Linear(*size), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers[:-1]).to(dtype)
    x = torch.randn(12, 32, generator=torch.Generator().manual_seed(1)).to(dtype)
    target = x[:, :1].sin()
    return model, layers[::2], lambda run, rows: (run(x[rows]) - target[rows]).square().mean()


def qlora(storage=torch.float32, dtype=torch.float32, format="nf4"):
    model = tiny_models.llama().train().to(dtype)
    nybble.quantize_model(model, format, method="absmax", quant_storage=storage)
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
    tokens = torch.randint(96, (12, 10), generator=torch.Generator().manual_seed(1))
    return model, model.model.layers, lambda run, rows: run(tokens[rows], labels=tokens[rows]).loss


def accelerated(build, checkpointed=False, reads_logits=False):
    model, blocks, loss_of = build()
    nybble.accelerate(model)
    for module in (model.model, *blocks):
        module.gradient_checkpointing = checkpointed

    def from_logits(run, rows):
        def call(tokens, labels):
            logits = run(tokens, labels=labels).logits[:, :-1].flatten(0, 1).float()
            return SimpleNamespace(loss=functional.cross_entropy(logits, labels[:, 1:].flatten()))

        return loss_of(call, rows)

    return model, blocks, from_logits if reads_logits else loss_of


def outputs_under_ddp(format):
    """Each rank quantizes weights of its own, as it does for a layer that no checkpoint has."""
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(2)))
    nybble.nn.parametrize.replace_parameter_4bit(model[1], "weight")
    nybble.quantize_model(model, format, method="absmax")
    before = model(x := torch.ones(1, 128))
    return before.detach().numpy(), DistributedDataParallel(model)(x).detach().numpy()


def muon(params):
    """These gradients have a low rank, so further iterations would magnify the rounding."""
    groups = [[x for x in params if (x.dim() == 2) is flag] for flag in (True, False)]
    groups = [{"params": x, "use_muon": x[0].dim() == 2} for x in groups]
    return nybble.optim.Muon8bit(groups, lr=2e-2, adamw_lr=2e-3, min_8bit_size=100, ns_steps=1)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def train(
    engine, build, optimizer, steps, *, seed=0, save=None, load=None, param_dtype=None, **options
):
    """Return the losses, the trained parameters, and how many frozen bytes this rank holds."""
    torch.manual_seed(seed)
    model, blocks, loss_of = build()
    rank, size = (dist.get_rank(), dist.get_world_size()) if engine else (0, 1)
    if engine == "fsdp":
        mesh, policy = init_device_mesh("cpu", (size,)), MixedPrecisionPolicy(param_dtype)
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh, mp_policy=policy)
    wrapped = model
    if engine in ("ddp", "ddp-searching"):
        wrapped = DistributedDataParallel(model, find_unused_parameters=engine != "ddp")
    torch.manual_seed(seed + rank)  # as training scripts do
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = optimizer(trained)

    options = StateDictOptions(**options)

    def states():
        return dict(
            zip(
                ("model", "optimizer"),
                get_state_dict(model, optimizer, options=options),
                strict=True,
            )
        )

    if load is not None:
        checkpoints.load(loaded := states(), checkpoint_id=load)
        set_state_dict(
            model,
            optimizer,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
            options=options,
        )
    losses = []
    for _ in range(steps):
        loss = loss_of(wrapped, slice(rank, None, size))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach().float() / size)
        if engine:
            dist.all_reduce(losses[-1])
    if save is not None:
        checkpoints.save(states(), checkpoint_id=save)
    frozen = [param for name, param in model.named_parameters() if "base_layer" in name]
    held = sum(getattr(param, "_local_tensor", param).nbytes for param in frozen)
    return (
        torch.stack(losses).numpy(),
        torch.cat([whole(item).float().flatten() for item in trained]).numpy(),
        held,
    )
