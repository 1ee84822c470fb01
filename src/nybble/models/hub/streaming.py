"""Quantizing a model while its weights are read, so that it is never in memory as a whole."""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.internals.transformers import knows_weights_on_disk, weights_on_disk
from nybble.models.annotations import Model
from nybble.models.hub.sources import Source, explained, shape_mismatch
from nybble.models.quantize.model import quantize_selection
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import select_weights
from nybble.models.quantize.weights import Weights


def load_and_quantize(
    source: Source,
    skeleton: Model,
    plan: Plan,
    device: torch.device,
    dtype: torch.dtype | str,
    skip: Iterable[str] | None = None,
    scratch: Path | None = None,
    progress: bool = False,
) -> tuple[Model, QuantizationReport]:
    """Weights that transformers converts as it loads, such as experts, wait under `scratch`."""
    with explained(f"quantize {source.name}"), tempfile.TemporaryDirectory(dir=scratch) as folder:
        holders = [id(weight) for _, weight in skeleton.named_parameters(remove_duplicate=False)]
        large = {
            target.module
            for target in select_weights(skeleton, skip, plan.recipe).targets.values()
            if target.kind in ("linear", "experts") and holders.count(id(target.weight)) == 1
        }
        device_map = dict(_places(skeleton, "", large if knows_weights_on_disk() else set()))
        with _without_offload_warning():
            model = source.model(
                skeleton, dtype=dtype, device_map=device_map, offload_folder=folder
            )
        weights = Weights(_take_over_from_accelerate(model), device)
        selection = select_weights(model, skip, plan.recipe)
        _bring_in(model, weights, device, {id(x.weight) for x in selection.targets.values()})
        return model, quantize_selection(model, selection, plan, weights, progress)


@contextlib.contextmanager
def _without_offload_warning() -> Iterator[None]:
    logger = logging.getLogger("accelerate.big_modeling")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The following device_map keys")  # are parameters
            yield
    finally:
        logger.disabled = was_disabled


def _places(module: nn.Module, name: str, large: set[nn.Module]) -> Iterator[tuple[str, str]]:
    if module in large or large.isdisjoint(module.modules()):
        yield name, "disk" if module in large else "cpu"
        return
    prefix = f"{name}." if name else ""
    for key, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield prefix + key, "cpu"
    for key, child in module._modules.items():
        if child is not None:
            yield from _places(child, prefix + key, large)


def _take_over_from_accelerate(model: nn.Module) -> dict[nn.Module, Mapping[str, Tensor]]:
    """Remove the hooks that would load weights for each call, and return what they read from."""
    from accelerate.hooks import remove_hook_from_module

    on_disk = {}
    for name, module in model.named_modules():
        if (stored := weights_on_disk(module)) is not None:
            on_disk[module] = stored
            for key, parameter in module.named_parameters(name, recurse=False):
                # transformers checks the shape of none that it leaves on disk.
                if (shape := stored[key.rpartition(".")[2]].shape) != parameter.shape:
                    raise ModelError(shape_mismatch(key, shape, parameter.shape))
        remove_hook_from_module(module)
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
    vars(model).pop("hf_device_map", None)
    return on_disk


def _bring_in(model: nn.Module, weights: Weights, device: torch.device, staying: set[int]) -> None:
    """Put all on `device` but for those of the parameters `staying` that are on disk."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_meta:
                parameter.data = parameter.data.to(device)
            elif id(parameter) not in staying:
                values = weights.read(module, name).clone()  # not a view of the mapped file
                module._parameters[name] = nn.Parameter(values, parameter.requires_grad)
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.to(device)
