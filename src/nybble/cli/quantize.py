"""Quantize a model into a folder, in the format of bitsandbytes or of compressed-tensors."""

import argparse

from nybble.cli import arguments as shared
from nybble.models.quantize.folder import quantize_to_folder
from nybble.models.quantize.recipe import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=shared.MODEL_HELP)
    shared.add_output(parser)
    shared.add_loading(parser)
    shared.add_quantization(parser, "nf4")
    shared.add_field(parser)


def run(arguments: argparse.Namespace) -> int:
    recipe = Recipe(**shared.recipe_options(arguments))
    report = quantize_to_folder(
        shared.source_of(arguments.model, arguments),
        arguments.out,
        recipe,
        device=arguments.device,
        field=arguments.field,
        force=arguments.force,
        **shared.run_options(arguments),
    )
    print(f"{report}\nwrote {arguments.out}")
    return 0
