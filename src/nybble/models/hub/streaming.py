"""Quantizing a model while its weights are read, so that it is never in memory as a whole."""

import collections
import contextlib
import functools
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.internals.pytorch import HAS_LAZY_TENSORS
from nybble.internals.transformers import knows_weights_on_disk, weights_on_disk
from nybble.models.annotations import Model
from nybble.models.hub.deferred import Deferred, deferred_in, place, return_freed_memory, values_of
from nybble.models.hub.sources import Source, explained, read_tensors, shape_mismatch
from nybble.models.quantize.model import quantize_selection
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.report import QuantizationReport
from nybble.models.quantize.selection import kind_of, select_weights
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
        large = _large_modules(skeleton, skip, plan.recipe)
        model, on_disk = _load_without(large, source, skeleton, dtype, folder)
        weights = Weights(on_disk, device)
        selection = select_weights(model, skip, plan.recipe)
        _bring_in(model, weights, device, {id(x.weight) for x in selection.targets.values()})
        return model, quantize_selection(model, selection, plan, weights, progress)


def load_deferred(
    source: Source,
    skeleton: Model,
    device: torch.device,
    dtype: torch.dtype,
    skip: Iterable[str],
    scratch: Path,
) -> Model:
    """Return a model that runs, but reads its linear layers and experts whenever it uses them.

    The modules `skip` are held in memory. `scratch` is as above, and must outlast the model.
    """
    names = dict(skeleton.named_modules(remove_duplicate=False))
    skip = [name for name in skip if name in names]  # the adapter is checked later
    large = _large_modules(skeleton, skip, Recipe(experts=True)) if HAS_LAZY_TENSORS else set()
    # transformers would read all weights in order to widen them, even those that stay on disk.
    with source.reading():
        stored = {x.dtype for file in source.weight_files() for x in read_tensors(file).values()}
    floats = [x for x in stored if x.is_floating_point]
    narrow = floats[0] if len(floats) == 1 and floats[0].itemsize == 2 < dtype.itemsize else dtype
    model, on_disk = _load_without(large, source, skeleton, narrow, str(scratch))
    if narrow != dtype:
        model._apply(lambda x: x.to(dtype) if x.dtype == narrow else x)
        model.config.dtype = dtype
    staying = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.is_meta and kind_of(module, name)
    ]
    _bring_in(model, Weights(on_disk, device), device, {id(item[2]) for item in staying})
    for module, name, parameter in staying:
        read = functools.partial(on_disk[module].__getitem__, name)
        place(module, name, Deferred(read, parameter, device=device))
    return model


def quantize_deferred(
    model: nn.Module, skip: Iterable[str] | None, plan: Plan, progress: bool = False
) -> QuantizationReport:
    """Quantize a model whose weights may be deferred. Those that are left out stay deferred."""
    deferred, readers = deferred_in(model), collections.defaultdict[Any, Any](dict)
    for module, name, weight in deferred:
        readers[module][name] = weight
        place(module, name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    selection = select_weights(model, skip, plan.recipe)
    chosen = {(target.module, target.attribute) for target in selection.targets.values()}
    others = [item for item in deferred if item[:2] not in chosen]
    for module, name, weight in others if plan.batch is not None else ():  # the model will run
        place(module, name, weight.materialize())
    report = quantize_selection(model, selection, plan, _DeferredWeights(dict(readers)), progress)
    for module, name, weight in others:
        held = module.get_parameter(name)
        place(module, name, weight if held.is_meta else Deferred(held.detach, held))
    return report


class _DeferredWeights(Weights):
    def read(self, module: nn.Module, attribute: str) -> Tensor:
        if isinstance(weight := super().read(module, attribute), Deferred):
            return_freed_memory(weight)
        return values_of(weight)


def _large_modules(skeleton: Model, skip: Iterable[str] | None, recipe: Recipe) -> set[nn.Module]:
    holders = [id(weight) for _, weight in skeleton.named_parameters(remove_duplicate=False)]
    return {
        target.module
        for target in select_weights(skeleton, skip, recipe).targets.values()
        if target.kind in ("linear", "experts") and holders.count(id(target.weight)) == 1
    }


def _load_without(
    large: set[nn.Module], source: Source, skeleton: Model, dtype: torch.dtype | str, folder: str
) -> tuple[Model, dict[nn.Module, Mapping[str, Tensor]]]:
    """The parameters of the modules `large` are left on the meta device."""
    device_map = dict(_places(skeleton, "", large if knows_weights_on_disk() else set()))
    with _without_offload_warning():
        model = source.model(skeleton, dtype=dtype, device_map=device_map, offload_folder=folder)
    return model, _take_over_from_accelerate(model)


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
