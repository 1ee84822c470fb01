"""Quantizing one weight, by each method. All give the same format."""

from torch import Tensor

from nybble.formats.weight import PackedWeight
from nybble.models.calibrate.gptq import InputStatistics
from nybble.models.quantize.recipe import Recipe
from nybble.models.quantize.selection import Target
from nybble.nn.parametrize import as_matrix


def by_absmax(values: Tensor, target: Target, recipe: Recipe) -> PackedWeight:
    format, matrix = recipe.format(target.quant), as_matrix(values, target.kind == "experts")
    return format.reshape(format.quantize(matrix, f"the weight of {target.name}"), values.shape)


def by_search(
    values: Tensor, target: Target, recipe: Recipe, importance: Tensor | None = None
) -> PackedWeight:
    if values.numel() == 0:
        return by_absmax(values, target, recipe)
    format, matrix = recipe.format(target.quant), as_matrix(values, target.kind == "experts")
    grid = format.grid(matrix)
    grid.fit(matrix, importance, recipe.signed_scales and format.is_lopsided)
    return format.reshape(grid.pack(grid.round(matrix)), values.shape)


def by_gptq(
    values: Tensor, target: Target, recipe: Recipe, inputs: InputStatistics, wanted: Tensor
) -> PackedWeight:
    """Round `wanted`, the float32 matrix that should take the place of `values`."""
    format = recipe.format(target.quant)
    grid = format.grid(values)
    grid.fit(wanted, inputs.importance(), recipe.signed_scales and format.is_lopsided)
    return grid.pack(inputs.round(wanted, grid))
