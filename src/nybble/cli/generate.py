"""Answer a prompt with a language model, quantized as it loads unless it is already."""

import argparse
import dataclasses
import sys
from typing import Any

from nybble.cli import arguments as shared
from nybble.errors import ModelError
from nybble.generation.answers import sampling_options
from nybble.generation.cache import Cache
from nybble.generation.native_decoder import runs_natively
from nybble.models.hub.loading import LoadedModel, load, parse_device
from nybble.models.quantize.recipe import QUANTS, Recipe
from nybble.models.quantize.report import format_bytes, model_bytes
from nybble.ops.selection import backend_for, load_backend

_MOSTLY_UNQUANTIZED = 0.75  # a model that keeps this share of its size deserves an explanation


def add_model(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    """Add what `generate` and `chat` share."""
    parser.add_argument("model", metavar="MODEL", help=f"{shared.MODEL_HELP}; may be an adapter")
    parser.add_argument("--adapter", help="a peft adapter to put on MODEL, unmerged")
    parser.add_argument(
        "--max-new-tokens",
        type=shared.positive,
        default=max_new_tokens,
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
    parser.add_argument("--experts", choices=QUANTS, help="quantize the experts of a mixture too")
    parser.add_argument("--int8-cache", action="store_true", help="hold keys and values in 8 bits")
    group = parser.add_argument_group("sampling")
    group.add_argument("--temperature", type=float, metavar="T", help="0 picks the likeliest token")
    group.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    group.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest share P")
    group.add_argument(
        "--min-p", type=float, metavar="P", help="leave out tokens under P times the likeliest"
    )
    group.add_argument(
        "--repetition-penalty", type=float, metavar="R", help="above 1, tokens repeat less"
    )
    group.add_argument("--seed", type=int, metavar="N", help="makes sampling repeat")
    shared.add_loading(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, max_new_tokens=128)
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        help="the user's message; plain text if there is no chat template",
    )
    stepping = parser.add_mutually_exclusive_group()
    stepping.add_argument("--no-graph", action="store_true", help="use transformers' own loop")
    stepping.add_argument(
        "--compile", action="store_true", help="run the model's own layers through torch.compile"
    )


def sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the checked options, as `nybble.stream` takes them."""
    names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
    options = {name: getattr(arguments, name) for name in names}
    try:
        sampling_options(**options)
    except ValueError as error:
        raise ModelError(str(error)) from error
    return options | {"seed": arguments.seed}


def load_model(arguments: argparse.Namespace, for_decoder: bool = True) -> LoadedModel:
    source, device = shared.source_of(arguments.model, arguments), parse_device(arguments.device)
    if for_decoder and device.type == "cpu":
        source = dataclasses.replace(source, dtype="auto")
    quant = None if arguments.quant == "none" else arguments.quant or "auto"
    loaded, notices = load(
        source, quant, device, arguments.embeddings, True, arguments.adapter, arguments.experts
    )
    if source.dtype and not runs_natively(loaded.model):
        loaded.model.float()  # PyTorch is slow in 16 bits on most CPUs
    for notice in notices:
        shared.notify(notice)
    report = loaded.report
    if report is not None and report.bytes_after > _MOSTLY_UNQUANTIZED * report.bytes_before:
        print(report, file=sys.stderr)
    return loaded


def run(arguments: argparse.Namespace) -> int:
    options = sampling(arguments)
    for_decoder = not (arguments.no_graph or arguments.compile)
    if arguments.int8_cache and not for_decoder:
        raise ModelError("--int8-cache needs nybble's decoder, so not --no-graph or --compile")
    model, tokenizer, report = load_model(arguments, for_decoder)
    assert tokenizer is not None  # as the model takes text
    from nybble.generation.loop import generate  # needs transformers, which is there by now

    result = generate(
        model,
        tokenizer,
        arguments.prompt,
        arguments.max_new_tokens,
        lambda text: print(text, end="", flush=True),
        static=False if arguments.no_graph else None,
        compile=arguments.compile,
        on_notice=shared.notify,
        cache=Cache(int8=True) if arguments.int8_cache else None,
        seed=options.pop("seed"),
        **sampling_options(**options),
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
