"""Show what quantizing cost: size, perplexity, divergence, and the layers that hurt the most."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import torch

from nybble.cli import arguments as shared
from nybble.cli.eval_text import of_one, of_several, sample
from nybble.errors import ModelError
from nybble.models.calibrate import texts
from nybble.models.calibrate.documents import Documents
from nybble.models.evaluate.candidates import (
    Candidate,
    check_vocabulary,
    expanded_types,
    for_scoring,
    load_candidate,
)
from nybble.models.evaluate.comparison import Comparison
from nybble.models.evaluate.evaluation import evaluate
from nybble.models.evaluate.plotting import check_plottable, plot_layers
from nybble.models.evaluate.size_plot import plot_sizes
from nybble.models.evaluate.stored import describe, stored_bytes
from nybble.models.hub.loading import parse_device
from nybble.models.hub.record import recorded_source
from nybble.models.hub.sources import Source, explained
from nybble.models.quantize.report import model_bytes, some_of

_SCORES = "kl", "top_token_agreement", "perplexity"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=shared.MODEL_HELP)
    parser.add_argument(
        "others", metavar="MODEL", nargs="*", default=[], help="more, to compare in one table"
    )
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
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw error by layer, or for several models KL against size, as .png, .svg or .pdf",
    )
    shared.add_field(parser)
    shared.add_loading(parser)


def run(arguments: argparse.Namespace) -> int:
    file = texts.EVALUATION_TEXT if arguments.text is None else arguments.text
    documents = texts.read_documents(file, arguments.field, arguments.max_tokens, leading=True)
    if arguments.plot is not None:
        check_plottable(arguments.plot)
    names = [arguments.model, *getattr(arguments, "others", ())]
    sources = [for_scoring(shared.source_of(name, arguments)) for name in names]
    if len(sources) > 1:
        _compare(sources, documents, arguments)
    else:
        _examine(sources[0], documents, arguments)
    return 0


def _examine(source: Source, documents: Documents, arguments: argparse.Namespace) -> None:
    _, model, tokenizer = candidate = load_candidate(source, parse_device(arguments.device))
    if reference := _reference([source], arguments):
        check_vocabulary(candidate, reference.source.name, reference.tokenizer)
    if kinds := ", ".join(expanded_types(source)):
        shared.notify(f"expanded {kinds} to floats; the costs by layer leave those layers out")

    windows = texts.leading_windows(documents, tokenizer, model, arguments.max_tokens)
    with explained(f"evaluate {source.name}"):
        result = evaluate(model, windows, reference.model if reference else None)
    figures = {
        "model": source.name,
        "reference": reference and reference.source.name,
        "text": arguments.text,
        "reading": arguments.text and documents.description(tokenizer),
        "bytes": stored_bytes(source),
        "reference_bytes": reference and stored_bytes(reference.source),
        "memory_bytes": model_bytes(model),
        "reference_memory_bytes": reference and model_bytes(reference.model),
        **dataclasses.asdict(result),
    }
    print(json.dumps(figures, indent=2) if arguments.json else of_one(figures), flush=True)
    if arguments.plot is not None:
        if not result.layers:
            raise ModelError(f"there is nothing to plot: {source.name} has no quantized layer")
        title = f"{source.name} against {figures['reference']}: KL {result.kl:.3g}"
        plot_layers(result.layers, title, arguments.plot)


def _compare(sources: list[Source], documents: Documents, arguments: argparse.Namespace) -> None:
    rows = [describe(source)._asdict() for source in sources]  # a wrong name fails at once
    reference, device = _reference(sources, arguments), parse_device(arguments.device)
    comparison = Comparison(documents, arguments.max_tokens, reference, device)
    scored, failed = [], []
    for number, (source, row) in enumerate(zip(sources, rows, strict=True), 1):
        if sys.stderr.isatty():
            shared.notify(f"scoring {source.name}, {number} of {len(sources)}")
        try:
            result = comparison.score(source)
        except (ModelError, torch.OutOfMemoryError) as error:  # the others' figures are kept
            shared.notify(f"left out {source.name}: {error}")
            failed.append(source.name)
        else:
            scored.append(row | {name: getattr(result, name) for name in _SCORES})
    if scored:
        own = {"perplexity": result.reference_perplexity}
        figures = {
            "reference": reference and describe(reference.source)._asdict() | own,
            "text": arguments.text,
            "reading": arguments.text and comparison.reading,
            "tokens": result.tokens,
            "models": scored,
        }
        print(json.dumps(figures, indent=2) if arguments.json else of_several(figures), flush=True)
        if arguments.plot is not None:
            _plot(figures, arguments.plot)
    if failed:
        raise ModelError(f"could not score {some_of(failed)}")


def _reference(sources: list[Source], arguments: argparse.Namespace) -> Candidate | None:
    reference = None
    if arguments.reference is None:
        reference = _recorded_reference(sources, arguments)
    elif arguments.reference != "none":
        source = shared.source_of(arguments.reference, arguments)
        reference = load_candidate(source, parse_device(arguments.device))
    if reference is None and arguments.plot is not None:
        raise ModelError("--plot needs a --reference to measure the error against")
    return reference


def _recorded_reference(sources: list[Source], arguments: argparse.Namespace) -> Candidate | None:
    try:
        names = sorted({name for source in sources if (name := recorded_source(source.name))})
        if len(names) > 1:
            raise ModelError(f"the models were made from different ones: {some_of(names)}")
        if names:
            source = Source(names[0], False, arguments.drop_unused)  # the user did not name it
            return load_candidate(source, parse_device(arguments.device))
    except ModelError as error:
        shared.notify(f"no reference: {error}")
    return None


def _plot(figures: dict[str, Any], path: Path) -> None:
    rows = figures["models"]
    labels = [Path(row["model"]).name.removesuffix(".gguf") for row in rows]
    if len(set(filter(None, labels))) < len(rows):
        labels = [row["model"] for row in rows]
    points = [(y, x["kind"], x["bytes"], x["kl"]) for x, y in zip(rows, labels, strict=True)]
    plot_sizes(points, f"Against {figures['reference']['model']}, on {sample(figures)}", path)
