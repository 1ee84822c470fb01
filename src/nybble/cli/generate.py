"""Answer a prompt with a language model, quantized as it loads unless it is already."""

import argparse
import sys

from nybble.cli import arguments as shared
from nybble.models.hub.loading import load, parse_device
from nybble.models.quantize.recipe import QUANTS, Recipe
from nybble.models.quantize.report import format_bytes, model_bytes
from nybble.ops.selection import backend_for, load_backend

_MOSTLY_UNQUANTIZED = 0.75  # a model that keeps this share of its size deserves an explanation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{shared.MODEL_HELP}; may be an adapter")
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        help="the user's message; plain text if there is no chat template",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=shared.positive,
        default=128,
        metavar="N",
        help="stop after this many; default: %(default)s",
    )
    parser.add_argument(
        "--quant",
        choices=(*QUANTS, "none"),
        help="default: nf4, unless MODEL is quantized, merged or an adapter",
    )
    parser.add_argument(
        "--embeddings", choices=QUANTS, help="quantize the embeddings and the output head too"
    )
    stepping = parser.add_mutually_exclusive_group()
    stepping.add_argument(
        "--no-graph", action="store_true", help="on CUDA, do not replay the step as a graph"
    )
    stepping.add_argument(
        "--compile", action="store_true", help="wait for torch.compile, for faster steps"
    )
    shared.add_loading(parser)


def run(arguments: argparse.Namespace) -> int:
    source, device = shared.source_of(arguments.model, arguments), parse_device(arguments.device)
    quant = None if arguments.quant == "none" else arguments.quant or "auto"
    (model, tokenizer, report), notices = load(source, quant, device, arguments.embeddings, True)
    assert tokenizer is not None  # as the model takes text
    from nybble.generation.loop import generate  # needs transformers, which is there by now

    for notice in notices:
        shared.notify(notice)
    if report is not None and report.bytes_after > _MOSTLY_UNQUANTIZED * report.bytes_before:
        print(report, file=sys.stderr)
    result = generate(
        model,
        tokenizer,
        arguments.prompt,
        arguments.max_new_tokens,
        lambda text: print(text, end="", flush=True),
        static=False if arguments.no_graph else None,
        compile=arguments.compile,
        on_notice=shared.notify,
    )
    print(flush=True)

    memory = f"{format_bytes(model_bytes(model))} on {model.device}"
    if report is not None:
        product = Recipe(report.quant).format().product_kernel(transpose=True)
        kernels = backend_for(product, model.device.type)
        memory += (
            f" ({format_bytes(report.bytes_before)} unquantized); {len(report.quantized)} layers "
            f"in {report.quant} on the {kernels} backend ({load_backend(kernels).description})"
        )
    speed = f"{result.tokens} tokens, the first after {result.first_token_seconds:.2f} s"
    if result.tokens_per_second is not None:
        speed = f"{result.tokens_per_second:.1f} tokens/s; {speed}"
    if result.setup_seconds:
        speed += f"; {result.setup_seconds:.2f} s more to prepare the step"
    # The answer alone goes to stdout, so that it can be piped.
    print(f"\nmemory: {memory}\nspeed: {speed}", file=sys.stderr)
    return 0
