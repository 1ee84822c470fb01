"""Quantizing one weight, by each method. All give the same format."""

from torch import Tensor, nn

from nybble.models.calibrate.gptq import InputStatistics
from nybble.models.grids import grid_for
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.selection import Target
from nybble.models.scale_search import search_scales
from nybble.nn import int8params, params4bit


def _as_matrix(values: Tensor, target: Target) -> Tensor:
    """Return a row for each output, so that int8 gives each its own scale."""
    return values.flatten(0, -2) if target.kind == "experts" else values.flatten(1)


def by_absmax(values: Tensor, target: Target, recipe: Recipe) -> nn.Parameter:
    name = f"the weight of {target.name}"
    if target.quant == "int8":
        codes, scales = int8params.quantize_weight(_as_matrix(values, target), name)
        return int8params.Int8Params(codes.view(values.shape), SCB=scales)
    packed, state = params4bit.quantize_weight(
        values,
        name,
        blocksize=recipe.blocksize,
        compress_statistics=recipe.compress_statistics,
        quant_type=target.quant,
        quant_storage=recipe.quant_storage,
    )
    return params4bit.Params4bit.from_state(packed, state)


def by_search(
    values: Tensor, target: Target, recipe: Recipe, importance: Tensor | None = None
) -> nn.Parameter:
    if values.numel() == 0:
        return by_absmax(values, target, recipe)
    matrix = _as_matrix(values, target)
    grid = grid_for(target.quant, matrix, recipe)
    grid.set_scales(search_scales(matrix, grid, importance, _is_signed(target, recipe)))
    return grid.parameter(grid.round(matrix), values.shape, values.dtype)


def by_gptq(
    values: Tensor, target: Target, recipe: Recipe, inputs: InputStatistics, wanted: Tensor
) -> nn.Parameter:
    """Round `wanted`, the float32 matrix that should take the place of `values`."""
    grid = grid_for(target.quant, wanted, recipe)
    grid.set_scales(search_scales(wanted, grid, inputs.importance(), _is_signed(target, recipe)))
    return grid.parameter(inputs.round(wanted, grid), values.shape, values.dtype)


def _is_signed(target: Target, recipe: Recipe) -> bool:
    return recipe.signed_scales and target.quant == "nf4"
