"""Show what quantizing cost: size, perplexity, divergence, and the layers that hurt the most."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from nybble.cli import arguments as shared
from nybble.cli.tables import table
from nybble.errors import ModelError
from nybble.models.annotations import Model, Tokenizer
from nybble.models.calibrate import texts
from nybble.models.evaluate.evaluation import evaluate
from nybble.models.evaluate.plotting import check_plottable, plot_layers
from nybble.models.hub.loading import load, parse_device
from nybble.models.hub.record import recorded_source
from nybble.models.hub.sources import Source, explained
from nybble.models.quantize.report import format_bytes, model_bytes

_LISTED_LAYERS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=shared.MODEL_HELP)
    parser.add_argument(
        "--reference",
        metavar="MODEL",
        help="to compare with, or none; default: the model that `nybble quantize` made MODEL from",
    )
    parser.add_argument("--text", metavar="FILE", help=shared.TEXT_HELP)
    parser.add_argument(
        "--max-tokens",
        type=shared.positive,
        default=4096,
        metavar="N",
        help="from the start of the text; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw error by layer, as .png, .svg or .pdf"
    )
    shared.add_field(parser)
    shared.add_loading(parser)


def run(arguments: argparse.Namespace) -> int:
    file = texts.EVALUATION_TEXT if arguments.text is None else arguments.text
    documents = texts.read_documents(file, arguments.field, arguments.max_tokens, leading=True)
    if arguments.plot is not None:
        check_plottable(arguments.plot)
    model, tokenizer = _load(arguments.model, arguments, arguments.trust_remote_code)
    reference_name, reference = _reference(arguments)
    reference_model, its_tokenizer = reference or (None, tokenizer)
    if reference is None and arguments.plot is not None:
        raise ModelError("--plot needs a --reference to measure the error against")
    if its_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise ModelError(f"{reference_name} has another vocabulary than {arguments.model}")

    windows = texts.leading_windows(documents, tokenizer, model, arguments.max_tokens)
    with explained(f"evaluate {arguments.model}"):
        result = evaluate(model, windows, reference_model)
    figures = {
        "model": arguments.model,
        "reference": reference_name,
        "text": arguments.text,
        "reading": arguments.text and documents.description(tokenizer),
        "bytes": _stored_bytes(arguments.model),
        "reference_bytes": reference_name and _stored_bytes(reference_name),
        "memory_bytes": model_bytes(model),
        "reference_memory_bytes": None if reference is None else model_bytes(reference[0]),
        **dataclasses.asdict(result),
    }
    print(json.dumps(figures, indent=2) if arguments.json else _as_text(figures), flush=True)
    if arguments.plot is not None:
        if not result.layers:
            raise ModelError(f"there is nothing to plot: {arguments.model} has no quantized layer")
        title = f"{arguments.model} against {reference_name}: KL {result.kl:.3g}"
        plot_layers(result.layers, title, arguments.plot)
    return 0


def _load(name: str, arguments: argparse.Namespace, is_trusted: bool) -> tuple[Model, Tokenizer]:
    source = dataclasses.replace(shared.source_of(name, arguments), trust_remote_code=is_trusted)
    source.config()  # refuses an adapter, which has no size to show
    (model, tokenizer, _), _ = load(source, None, parse_device(arguments.device), causal=True)
    assert tokenizer is not None  # as the model takes text
    return model, tokenizer


def _reference(arguments: argparse.Namespace) -> tuple[str | None, tuple[Model, Tokenizer] | None]:
    if arguments.reference not in (None, "none"):
        name = arguments.reference
        return name, _load(name, arguments, arguments.trust_remote_code)
    try:
        if arguments.reference is None and (name := recorded_source(arguments.model)):
            return name, _load(name, arguments, is_trusted=False)  # the user did not name it
    except ModelError as error:
        shared.notify(f"no reference: {error}")
    return None, None


def _stored_bytes(name: str) -> int:
    return sum(file.stat().st_size for file in Source(name).weight_files())


def _as_text(figures: dict[str, Any]) -> str:
    sides = ["", "reference_"] if figures["reference"] else [""]
    rows = [
        ["", *filter(None, (figures["model"], figures["reference"]))],
        ["size on disk", *(format_bytes(figures[f"{side}bytes"]) for side in sides)],
        ["size in memory", *(format_bytes(figures[f"{side}memory_bytes"]) for side in sides)],
        ["perplexity", *(f"{figures[f'{side}perplexity']:.2f}" for side in sides)],
    ]
    where = f"On {figures['tokens']:,} tokens of {figures['text'] or 'the built-in text'}."
    if reading := figures["reading"]:
        where = f"{reading[0].upper()}{reading[1:]}.\n{where}"
    if not figures["reference"]:
        return f"{table(rows)}\n\n{where} --reference adds KL and top-token agreement."
    rows.append(["KL divergence", f"{figures['kl']:.4f} nats a token", ""])
    rows.append(["top-token agreement", f"{figures['top_token_agreement']:.1%}", ""])
    sections = [table(rows)]
    if worst := sorted(figures["layers"], key=lambda layer: -layer["kl"])[:_LISTED_LAYERS]:
        lines = [[x["name"], f"{x['kl']:.4f}", f"{x['relative_error']:.1%}"] for x in worst]
        sections.append(table([["costliest layers", "KL alone", "output error"], *lines]))
    return "\n\n".join([*sections, where])
