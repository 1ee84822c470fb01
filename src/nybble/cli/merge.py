"""Merge a LoRA adapter into its model, in 16 bits or quantized, and report what survived."""

import argparse
from typing import Any

import torch

from nybble.cli import arguments as shared
from nybble.errors import ModelError
from nybble.models.hub.sources import require_transformers
from nybble.models.merge.folder import merge_to_folder
from nybble.models.quantize.recipe import QUANTS, Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="the base model; default: the one ADAPTER names"
    )
    parser.add_argument("adapter", metavar="ADAPTER", help="peft's; a Hub name or a folder")
    shared.add_output(parser)
    parser.add_argument(
        "--base-quant",
        choices=(*QUANTS, "none"),
        help="the format that an unquantized MODEL was loaded in for the tuning, as in QLoRA; "
        "default: what ADAPTER says, else none",
    )
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="of the floats; default: float16 if MODEL is, else bfloat16",
    )
    parser.add_argument("--text", metavar="FILE", help=f"to measure on: {shared.TEXT_HELP}")
    shared.add_field(parser)
    shared.add_loading(parser)
    shared.add_quantization(parser, None)


def run(arguments: argparse.Namespace) -> int:
    options: dict[str, Any] = {}
    if arguments.bits is not None or arguments.size is not None:
        arguments.quant = Recipe.quant  # which a size replaces
    if arguments.quant is not None:
        options = shared.recipe_options(arguments) | shared.run_options(arguments)
    elif given := shared.changed_quantization_options(arguments):
        raise ModelError(f"--{given[0].replace('_', '-')} has no effect without --quant")
    if arguments.dtype is not None:
        options["dtype"] = getattr(torch, arguments.dtype)
    require_transformers(quiet=True)
    report = merge_to_folder(
        arguments.model,
        arguments.adapter,
        arguments.out,
        base_quant=arguments.base_quant,
        device=arguments.device,
        trust_remote_code=arguments.trust_remote_code,
        force=arguments.force,
        drop_unused=arguments.drop_unused,
        field=arguments.field,
        text=arguments.text,
        **options,
    )
    print(f"{report}\nwrote {arguments.out}")
    return 0
