"""The figures of `nybble eval`, as text."""

from collections.abc import Callable
from typing import Any

from nybble.cli.tables import table
from nybble.models.quantize.report import format_bytes

_LISTED_LAYERS = 5
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "model": ("model", str),
    "kind": ("kind", str),
    "bytes": ("size on disk", format_bytes),
    "bits_per_weight": ("bits per weight", "{:.2f}".format),
    "kl": ("KL", "{:.4f}".format),
    "top_token_agreement": ("top-token agreement", "{:.1%}".format),
    "perplexity": ("perplexity", "{:.2f}".format),
}


def sample(figures: dict[str, Any]) -> str:
    return f"{figures['tokens']:,} tokens of {figures['text'] or 'the built-in text'}"


def _footer(figures: dict[str, Any]) -> str:
    where = f"On {sample(figures)}."
    if reading := figures["reading"]:
        where = f"{reading[0].upper()}{reading[1:]}.\n{where}"
    advice = "" if figures["reference"] else " --reference adds KL and top-token agreement."
    return where + advice


def of_several(figures: dict[str, Any]) -> str:
    rows = list(figures["models"])
    if reference := figures["reference"]:
        rows.append(reference | {"kind": "reference"})
    columns = {key: column for key, column in _COLUMNS.items() if rows[0][key] is not None}
    cells = [
        [spell(row[key]) if key in row else "" for key, (_, spell) in columns.items()]
        for row in rows
    ]
    return f"{table([[title for title, _ in columns.values()], *cells])}\n\n{_footer(figures)}"


def of_one(figures: dict[str, Any]) -> str:
    sides = ["", "reference_"] if figures["reference"] else [""]
    rows = [
        ["", *filter(None, (figures["model"], figures["reference"]))],
        ["size on disk", *(format_bytes(figures[f"{side}bytes"]) for side in sides)],
        ["size in memory", *(format_bytes(figures[f"{side}memory_bytes"]) for side in sides)],
        ["perplexity", *(f"{figures[f'{side}perplexity']:.2f}" for side in sides)],
    ]
    if not figures["reference"]:
        return f"{table(rows)}\n\n{_footer(figures)}"
    rows.append(["KL divergence", f"{figures['kl']:.4f} nats a token", ""])
    rows.append(["top-token agreement", f"{figures['top_token_agreement']:.1%}", ""])
    sections = [table(rows)]
    if worst := sorted(figures["layers"], key=lambda layer: -layer["kl"])[:_LISTED_LAYERS]:
        lines = [[x["name"], f"{x['kl']:.4f}", f"{x['relative_error']:.1%}"] for x in worst]
        sections.append(table([["costliest layers", "KL alone", "output error"], *lines]))
    return "\n\n".join([*sections, _footer(figures)])
