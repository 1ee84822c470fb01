"""Answer a prompt with a language model, quantized as it loads."""

import argparse
import sys

from nybble.models.loading import load_model
from nybble.models.quantize import QUANTS
from nybble.models.report import format_bytes, model_bytes
from nybble.ops.selection import backend_for, load_backend

_MOSTLY_UNQUANTIZED = 0.75  # a model that keeps this share of its size deserves an explanation


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder")
    parser.add_argument(
        "prompt", help="the user's message; plain text if there is no chat template"
    )
    parser.add_argument(
        "--max-new-tokens", type=_positive, default=128, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda, ...; default: a GPU if there is one"
    )
    parser.add_argument(
        "--quant", choices=(*QUANTS, "none"), default="nf4", help="default: %(default)s"
    )


def run(arguments: argparse.Namespace) -> int:
    quant = None if arguments.quant == "none" else arguments.quant
    model, tokenizer, report = load_model(arguments.model, quant, arguments.device, quiet=True)
    from nybble.models.generation import generate  # needs transformers, which is there by now

    if report is not None and report.bytes_after > _MOSTLY_UNQUANTIZED * report.bytes_before:
        print(report, file=sys.stderr)
    result = generate(
        model,
        tokenizer,
        arguments.prompt,
        arguments.max_new_tokens,
        lambda text: print(text, end="", flush=True),
    )
    print(flush=True)

    memory = f"{format_bytes(model_bytes(model))} on {model.device}"
    if report is not None:
        kernels = backend_for(
            "int8_linear" if quant == "int8" else "matmul_4bit", model.device.type
        )
        memory += (
            f" ({format_bytes(report.bytes_before)} unquantized); {len(report.quantized)} layers "
            f"in {report.quant} on the {kernels} backend ({load_backend(kernels).description})"
        )
    speed = f"{result.tokens} tokens, the first after {result.first_token_seconds:.2f} s"
    if result.tokens_per_second is not None:
        speed = f"{result.tokens_per_second:.1f} tokens/s; {speed}"
    # The answer alone goes to stdout, so that it can be piped.
    print(f"\nmemory: {memory}\nspeed: {speed}", file=sys.stderr)
    return 0
