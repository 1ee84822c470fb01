"""The picture of error by layer."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from nybble.errors import ModelError
from nybble.models.evaluate.evaluation import LayerError
from nybble.models.hub.sources import explained

_IN_A_BLOCK = re.compile(r".*?\.(\d+)\.(.+)")


def check_plottable(path: Path) -> None:
    """Raise now what `plot_layers` would raise after the measuring."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ModelError(f"plots need nybble's `plot` extra: {error}") from error
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ModelError(f"cannot tell a picture format from {path}; end it in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ModelError(f"cannot write {path}: there is no folder {path.parent}")


def plot_layers(layers: Sequence[LayerError], title: str, path: Path) -> None:
    """Draw a line over the blocks for each kind of layer, and a level for each other layer."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    kinds: dict[str, list[tuple[int | None, LayerError]]] = collections.defaultdict(list)
    for layer in layers:
        match = _IN_A_BLOCK.fullmatch(layer.name)
        kind = re.sub(r"\.\d+\.", ".*.", match[2]) if match else layer.name
        kinds[kind].append((int(match[1]) if match else None, layer))

    figure = Figure(figsize=(10, 7), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    for number, (kind, members) in enumerate(kinds.items()):
        blocks = [block for block, _ in members]
        for axes, field in (upper, "kl"), (lower, "relative_error"):
            values = [getattr(layer, field) for _, layer in members]
            if blocks == [None]:
                axes.axhline(values[0], color=f"C{number}", linestyle="--", label=kind)
            else:
                style = ".-" if len(set(blocks)) == len(blocks) else "."
                axes.plot(blocks, values, style, color=f"C{number}", label=kind)
    upper.set(title=title, ylabel="estimated KL of the layer alone")
    lower.set(xlabel="block", ylabel="error of the layer's output")
    lower.xaxis.set_major_locator(MaxNLocator(integer=True))
    lower.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in upper, lower:
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    figure.legend(*upper.get_legend_handles_labels(), loc="outside right upper")
    with explained(f"write {path}"):
        figure.savefig(path, dpi=120)
