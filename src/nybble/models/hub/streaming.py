"""Quantizing a model while its weights are read, so that it is never in memory as a whole."""

import contextlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.models.hub.sources import Source, explained, shape_mismatch
from nybble.models.quantize.model import quantize_selection
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import select_weights
from nybble.models.quantize.weights import Weights


def load_and_quantize(
    source: Source,
    skeleton: nn.Module,
    plan: Plan,
    device: torch.device,
    dtype: torch.dtype | str,
    skip: Iterable[str] | None = None,
    scratch: Path | None = None,
    progress: bool = False,
) -> tuple[Any, QuantizationReport]:
    """Weights that transformers converts as it loads, such as experts, wait under `scratch`."""
    with explained(f"quantize {source.name}"):
        targets = select_weights(skeleton, skip, plan.recipe).targets.values()
    holders = [id(parameter) for _, parameter in skeleton.named_parameters(remove_duplicate=False)]
    large = {
        target.module
        for target in targets
        if target.kind in ("linear", "experts") and holders.count(id(target.weight)) == 1
    }
    with explained(f"quantize {source.name}"), tempfile.TemporaryDirectory(dir=scratch) as folder:
        device_map = dict(_places(skeleton, "", large))
        with _without_offload_warning():
            model = source.model(dtype, device_map, offload_folder=folder)
        on_disk = _take_over_from_accelerate(model)
        selection = select_weights(model, skip, plan.recipe)
        weights = Weights(on_disk, device)
        staying = {id(target.weight) for target in selection.targets.values()}
        _bring_in(model, weights, device, staying)
        return model, quantize_selection(model, selection, plan, weights, progress)


@contextlib.contextmanager
def _without_offload_warning() -> Iterator[None]:
    logger = logging.getLogger("accelerate.big_modeling")
    was_disabled, logger.disabled = logger.disabled, True
    try:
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


def _check_shapes(name: str, module: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """transformers checks none that it leaves on disk. These tensors are mapped, not yet read."""
    for key, parameter in module.named_parameters(recurse=False):
        if (shape := stored[key].shape) != parameter.shape:
            raise ModelError(shape_mismatch(f"{name}.{key}", shape, parameter.shape))


def _take_over_from_accelerate(model: Any) -> dict[nn.Module, Mapping[str, Tensor]]:
    """Remove the hooks that would load weights for each call, and return what they read from."""
    from accelerate.hooks import remove_hook_from_module

    on_disk: dict[nn.Module, Mapping[str, Tensor]] = {}
    for name, module in model.named_modules():
        if (hook := getattr(module, "_hf_hook", None)) is None:
            continue
        for part in getattr(hook, "hooks", [hook]):
            if getattr(part, "offload", False):
                _check_shapes(name, module, part.weights_map)
                on_disk[module] = part.weights_map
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
