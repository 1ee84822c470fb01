"""The picture of divergence against size, for several models."""

import collections
import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from nybble.errors import ModelError
from nybble.models.hub.sources import explained

_MARKERS = "os^Dv<>p"
# Where a label may stand: in points from its marker, from the best place on.
_OFFSETS = [
    (side * 7, rise * height) for height in range(7, 70, 11) for side in (1, -1) for rise in (1, -1)
]


class Point(NamedTuple):
    label: str
    kind: str
    bytes: int
    kl: float


def plot_sizes(
    points: Iterable[tuple[str, str, int, float]], title: str, path: str | os.PathLike[str]
) -> None:
    """Draw `(label, kind, bytes, kl)` points. A line joins the best of each kind."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    given = [Point(*point) for point in points]
    for point in given:
        if not (0 <= point.kl < math.inf and point.bytes > 0):
            raise ModelError(f"cannot plot {point.label}: {point.bytes} bytes, KL {point.kl}")
    if not (shown := [point for point in given if point.kl > 0]):
        raise ModelError("there is nothing to plot: no model differs from the reference")
    unit, size = ("GB", 1e9) if max(x.bytes for x in shown) >= 2e9 else ("MB", 1e6)
    kinds = collections.defaultdict(list)
    for point in shown:
        kinds[point.kind].append(point)

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    for number, (kind, members) in enumerate(kinds.items()):
        marker, color = _MARKERS[number % len(_MARKERS)], f"C{number}"
        for some, style, name in (frontier(members), "-", None), (members, marker, kind):
            sizes, errors = [x.bytes / size for x in some], [x.kl for x in some]
            axes.plot(sizes, errors, style, color=color, label=name)
    axes.set(xlabel=f"size on disk, {unit}", ylabel="KL divergence, nats a token", yscale="log")
    if exact := [point.label for point in given if point.kl == 0]:
        title += f"\nnot shown, as their KL is 0: {', '.join(exact)}"
    axes.set_title(title, parse_math=False, wrap=True)
    axes.margins(0.1)
    decades = math.log10(max(x.kl for x in shown) / min(x.kl for x in shown))
    steps = (1,) if decades > 3 else (1, 2, 5) if decades > 0.7 else range(1, 10)
    axes.yaxis.set_major_locator(LogLocator(subs=tuple(steps)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    _label(axes, [(x.label, (x.bytes / size, x.kl)) for x in shown])
    with explained(f"write {os.fspath(path)}"):
        figure.savefig(path, dpi=120)


def frontier(points: Iterable[Point]) -> list[Point]:
    """Return, by size, those that have less error than all that are no larger."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.bytes, point.kl)):
        if not best or point.kl < best[-1].kl:
            best.append(point)
    return best


def _label(axes: Any, labels: list[tuple[str, tuple[float, float]]]) -> None:
    """Put each label in the nearest place where it hides nothing, if there is one."""
    from matplotlib.transforms import Bbox

    axes.figure.draw_without_rendering()  # settles the layout
    taken = [Bbox([x - 8, x + 8]) for x in axes.transData.transform([xy for _, xy in labels])]
    taken.append(axes.get_legend().get_window_extent())
    joined = [line for line in axes.lines if line.get_linestyle() == "-"]
    lines = [axes.transData.transform_path(line.get_path()) for line in joined]
    for label, xy in sorted(labels, key=lambda item: -item[1][1]):  # labels go upward by choice
        style = {"textcoords": "offset points", "fontsize": 9, "va": "center", "parse_math": False}
        text = axes.annotate(label, xy, _OFFSETS[0], in_layout=False, **style)

        def cost(offset: tuple[int, int], text: Any = text) -> float:
            text.set(position=offset, ha="left" if offset[0] > 0 else "right")
            box = text.get_window_extent()
            is_outside = not all(axes.bbox.contains(*corner) for corner in box.corners())
            crossed = sum(line.intersects_bbox(box, filled=False) for line in lines)
            return 100 * (box.count_overlaps(taken) + is_outside) + 15 * crossed + abs(offset[1])

        cost(offset := min(_OFFSETS, key=cost))
        taken.append(text.get_window_extent())
        if abs(offset[1]) > abs(_OFFSETS[0][1]):  # too far to tell whose it is
            lead = {"arrowstyle": "-", "color": "gray", "linewidth": 0.5, "shrinkB": 4}
            axes.annotate("", xy, offset, textcoords="offset points", arrowprops=lead)
