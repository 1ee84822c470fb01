"""Arguments that several subcommands share."""

import argparse
import re
import sys
from typing import Any

from nybble.backends import Backend
from nybble.errors import ModelError
from nybble.formats.four_bit import DEFAULT_BLOCKSIZE
from nybble.formats.scales import BLOCKSIZES
from nybble.models.calibrate.batches import CALIBRATION_TOKENS
from nybble.models.hub.loading import parse_device
from nybble.models.hub.sources import Source, require_transformers
from nybble.models.quantize.recipe import DISTILL_TOKENS, EXTRAS, METHODS, QUANTS, Recipe
from nybble.ops.selection import try_backend

MODEL_HELP = "a Hugging Face Hub name, a folder, or a GGUF file"
TEXT_HELP = "text, JSON, JSON Lines, CSV, Parquet or Arrow; default: a built-in text"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([KMGT])(I?))?B?", text.upper())):
        raise argparse.ArgumentTypeError(f"must be a size such as 5GB or 700MiB, got {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda, ...; default: a GPU if there is one"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run code that comes with the model"
    )
    parser.add_argument(
        "--drop-unused",
        action="store_true",
        help="leave out stored tensors that the model has no place for, instead of stopping",
    )


def source_of(name: str, arguments: argparse.Namespace) -> Source:
    require_transformers(quiet=True)
    return Source(name, arguments.trust_remote_code, arguments.drop_unused)


def add_field(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--field",
        metavar="NAMES",
        help="the field of a file's records that holds the text, or several, such as title,body",
    )


def notify(notice: str) -> None:
    print(f"nybble: {notice}", file=sys.stderr)


def avoid_slow_gpu(arguments: argparse.Namespace) -> None:
    """On Apple's GPU, the reference would decode a whole weight at each call."""
    if vars(arguments).get("device", "") is None and parse_device(None).type == "mps":
        is_built = isinstance(try_backend("cpu"), Backend)
        arguments.device, other = ("cpu", "mps") if is_built else ("mps", "cpu")
        notify(f"using {arguments.device}, since nybble has no fast kernels for {other} here")


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def add_quantization(parser: argparse.ArgumentParser, quant: str | None) -> None:
    """`quant` is the default format."""
    group = parser.add_argument_group("quantization")
    formats = group.add_mutually_exclusive_group()
    formats.add_argument(
        "--quant", choices=QUANTS, default=quant, help=f"the format; default: {quant or 'floats'}"
    )
    formats.add_argument(
        "--bits",
        type=float,
        metavar="B",
        help="choose each layer's format, for so many bits a weight in all",
    )
    formats.add_argument("--size", type=byte_count, help="or for this size, such as 5GB or 700MiB")
    group.add_argument(
        "--method",
        choices=METHODS,
        help="from the fastest to the most accurate; default: gptq, or absmax for int8",
    )
    calibration = group.add_mutually_exclusive_group()
    calibration.add_argument("--calibration", metavar="FILE", help=TEXT_HELP)
    calibration.add_argument(
        "--no-calibration",
        dest="calibration",
        action="store_const",
        const=False,
        help="search by the weights alone",
    )
    group.add_argument(
        "--calibration-tokens",
        type=positive,
        default=CALIBRATION_TOKENS,
        metavar="N",
        help="use at most this many; default: %(default)s",
    )
    group.add_argument(
        "--distill-tokens",
        type=positive,
        default=DISTILL_TOKENS,
        metavar="N",
        help="the text that the model writes for --method distill; default: %(default)s",
    )
    group.add_argument(
        "--blocksize",
        "--block-size",
        type=int,
        choices=BLOCKSIZES,
        default=DEFAULT_BLOCKSIZE,
        metavar="N",
        help="4-bit weights that share a scale, 32 to 4096; default: %(default)s",
    )
    group.add_argument(
        "--nested",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="store the scales in 8 bits; default: yes",
    )
    group.add_argument(
        "--signed-scales", action="store_true", help="let NF4 scales be negative, for less error"
    )
    group.add_argument(
        "--skip",
        action="extend",
        type=lambda text: [entry.strip() for entry in text.split(",")],
        metavar="NAMES",
        help="modules to leave alone, such as down_proj,layers.0; may be repeated",
    )
    for kind in EXTRAS:
        group.add_argument(f"--{kind}", choices=QUANTS, help=f"quantize the {kind} too")


def recipe_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the fields of a valid `Recipe`, from the arguments of `add_quantization`."""
    names = (
        "quant",
        "method",
        "blocksize",
        "signed_scales",
        "bits",
        "size",
        "distill_tokens",
        *EXTRAS,
    )
    options = {name: getattr(arguments, name) for name in names}
    options["compress_statistics"] = arguments.nested
    try:
        Recipe(**options)
    except ValueError as error:
        raise ModelError(str(error)) from error
    return options


def run_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the other arguments of `add_quantization`, as `quantize_model` takes them."""
    names = ("calibration", "calibration_tokens", "skip")
    return {name: getattr(arguments, name) for name in names} | {"progress": True}


def changed_quantization_options(arguments: argparse.Namespace) -> list[str]:
    parser = argparse.ArgumentParser()
    add_quantization(parser, None)
    defaults = vars(parser.parse_args([]))
    return [name for name, default in defaults.items() if getattr(arguments, name) != default]
