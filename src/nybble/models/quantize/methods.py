"""Quantizing one weight, by each method. All give the same format."""

import dataclasses
import functools
from typing import Any

from torch import Tensor

from nybble.formats.weight import PackedWeight
from nybble.models.calibrate.gptq import InputStatistics
from nybble.models.calibrate.outputs import round_in_sets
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
    values: Tensor,
    target: Target,
    recipe: Recipe,
    inputs: InputStatistics,
    wanted: Tensor,
    outputs: Tensor | None = None,
) -> PackedWeight:
    """Round `wanted`, the float32 matrix that should take the place of `values`.

    With the Hessian of the `outputs`, rows make up for each other too, unless blocks span them.
    """
    format = recipe.format(target.quant)
    if outputs is None or wanted.shape[1] % recipe.blocksize:
        grid = format.grid(values[: len(wanted)])
        grid.fit(wanted, inputs.importance(), recipe.signed_scales and format.is_lopsided)
        return grid.pack(inputs.round(wanted, grid))
    # Nested scales belong to the whole matrix, and are made by `join`.
    plain = dataclasses.replace(recipe, compress_statistics=False)
    quantize = functools.partial(by_gptq, values, target, plain, inputs)
    stack: Any = format.join([round_in_sets(wanted, outputs, quantize)])
    return format.reshape(stack, values.shape)
