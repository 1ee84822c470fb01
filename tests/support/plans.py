"""Running one planner directly, and running plans on addresses without a GPU."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import torch

from nybble.backends.plan import Operand, Plan, map_tensors


def plan_of(planner, *args, device=None):
    """Return the plan for `args`, which include the outputs, and their tensors."""
    tensors = []
    map_tensors(tensors.append, args)
    plan = Plan("test", device or tensors[0].device)
    planner(plan, *map_tensors(plan.given, args))
    return plan, tensors


def run_plan(plan, tensors):
    return plan.runner()(list(tensors), [tensor.data_ptr() for tensor in tensors])


def planned(planner, *leading):
    """Return a function of tensors that plans and runs. `leading` are its first arguments."""

    def run(*args):
        run_plan(*plan_of(lambda plan, *rest: planner(plan, *leading, *rest), *args))

    return run


def _tensor_at(address, operand):
    if not operand.numel():
        return torch.empty(operand.shape, dtype=operand.dtype)
    memory = (ctypes.c_char * operand.ptr_range()).from_address(address)
    return torch.frombuffer(memory, dtype=operand.dtype).view(operand.shape)


def _compiled(kernel, examples, settings):
    """Stand in for a compiled kernel: take what its launcher takes, and interpret."""
    from nybble.internals.triton import is_descriptor, with_base

    def restore(value, example):
        if is_descriptor(example):
            return with_base(value, _tensor_at(value.base.data_ptr(), example.base))
        if type(example) is tuple:
            return tuple(map(restore, value, example))
        return _tensor_at(value, example) if isinstance(example, Operand) else value

    def run(*call):
        grid, args = call[:3], call[9:]
        assert call[3:9] == (0, "function", "metadata", None, None, None)
        assert len(args) == len(kernel.arg_names)
        kernel[grid](*map(restore, args, examples), *args[len(examples) :])

    return SimpleNamespace(run=run, function="function", packed_metadata="metadata")


@contextlib.contextmanager
def launching_on_addresses():
    """Make Triton's interpreter take the way of NVIDIA's GPUs, right up to the compiled kernel."""
    from triton.runtime.interpreter import InterpretedFunction

    from nybble.backends.gpu.runtime import launch
    from nybble.internals import triton as internals

    def warmup(kernel, *examples, grid, **settings):
        return _compiled(kernel, examples, settings)

    with (
        mock.patch.object(launch, "is_direct", return_value=internals.can_launch_directly()),
        mock.patch.object(launch, "ensure_context"),
        mock.patch.object(internals, "stream_finder", return_value=lambda _: 0),
        mock.patch.object(InterpretedFunction, "warmup", warmup),
    ):
        yield


def shipped_tiles(family):
    """Return each tile of a module `tiles` with each dtype it is chosen for, but for Gluon's."""
    from nybble.backends.gpu.runtime.target import Target

    pairs = [
        (tile, dtype)
        for capability in (90, 80, 0)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for tile in family.tiles_for(Target(capability, 1), dtype).values()
        if getattr(tile, "kernel", None) != "overlapped"
    ]
    return sorted(dict.fromkeys(pairs), key=lambda pair: pair[1] == torch.float32)
