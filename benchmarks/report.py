"""Tables and plots from raw rows. It needs no PyTorch, and no GPU."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

# Turing has no bfloat16.
HALF = "float16" if os.environ.get("NYBBLE_GPU_ARCH") == "sm_75" else "bfloat16"
NOISE = 0.05  # by which a graph's time may differ from one measurement to the next
CAPTIONS = {
    "nf4": "NF4 layer, microseconds a call",
    "nf4-bf16": "NF4 layer in bfloat16, microseconds a call",
    "int8": "LLM.int8 layer at threshold 6, microseconds a call",
    "groups": "Formats with a scale for each group, microseconds a call",
    "host": "The host's time for an eager call, microseconds",
    "quantize": "Quantizing and dequantizing, microseconds a call",
    "optimizer": "AdamW8bit step, microseconds of wall time",
    "smollm": "SmolLM2-135M-Instruct, milliseconds a token",
    "decoder": "The decoder, in tokens a second",
    "decoder-step": "The decoder at batch 1, in tokens a second",
    "cpu-decoder": "The decoder on the CPU, in tokens a second",
    "cpu-decoder-error": "KL divergence, in thousandths of a nat for each token",
    "cpu-decoder-memory": "`nybble generate` in NF4 on the CPU, in GB",
    "cpu-experts": "granite-3.1-1b-a400m-instruct through `generate`, in tokens a second",
    "cpu-gradient": "An NF4 layer's product and its input's gradient, microseconds a call",
    "cpu-qlora": "A LoRA step of SmolLM2-135M-Instruct, milliseconds; nybble is QLoRA, accelerated",
    "cpu-experts-tuning": "Held-out loss of granite-3.1-1b-a400m-instruct, with LoRA on experts",
    "graph": "A graph of the model's own layers, on a Llama-3-8B shape, milliseconds a token",
    "compiled": "`nybble generate --compile` on a Llama-3-8B shape, milliseconds a token",
    "first-use": "First use, with an empty compile cache",
    "cliffs": f"Batches over {NOISE:.0%} slower than the next larger one, microseconds a call",
    "dropin": "transformers and peft on a Llama-3-8B shape, milliseconds a step",
    "qlora": "An accelerated QLoRA step on a Llama-3-8B shape, milliseconds",
    "eight-bit": "An NF4 layer of 14336 x 4096 that multiplies in 8 bits, microseconds a call",
    "longest": "A checkpointed QLoRA step on a Llama-3-8B shape, with offloading",
    "full": "Training all weights of a Llama-3-8B shape with AdamW4bit",
    "experts": "Eight blocks of Qwen3-30B-A3B's shape",
    "all-experts": "A checkpointed QLoRA step of 2048 tokens on all of Qwen3-30B-A3B's shape",
}
PLOTTED = {
    "nybble": "nybble NF4",
    "bnb": "bitsandbytes NF4",
    "torch int4": "PyTorch int4",
    "GemLite": "GemLite int4",
}

Saved = dict[str, Any]  # a `Row`, with its part, device and machine


class Row(NamedTuple):
    labels: dict[str, Any]
    figures: dict[str, float]
    ratios: dict[str, float]


def speedups(times: dict[str, float], *others: str, of: str = "nybble") -> dict[str, float]:
    """Return the others' times over that `of` one contender: above 1, that one is faster."""
    suffix = "" if of == "nybble" else f" ({of})"
    present = [name for name in others if {name, of} <= times.keys()]
    return {f"x {name}{suffix}": times[name] / times[of] for name in present}


def merged(rows: Iterable[Saved]) -> list[Saved]:
    """Keep the last measurement of each row."""
    return list(
        {(row["device"], row["part"], *row["labels"].items()): row for row in rows}.values()
    )


def cells_of(row: Row) -> dict[str, str]:
    return (
        {name: str(label) for name, label in row.labels.items()}
        | {name: _figure(value) for name, value in row.figures.items()}
        | {name: f"{ratio:.2f}" for name, ratio in row.ratios.items()}
    )


def _figure(value: float) -> str:
    decimals = 0 if isinstance(value, int) or value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"


def markdown(rows: list[dict[str, str]]) -> list[str]:
    widest_first = sorted(rows, key=len, reverse=True)
    names = list(dict.fromkeys(itertools.chain.from_iterable(widest_first)))
    lines = [names, *([cells.get(name, "") for name in names] for cells in rows)]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return [head, f"|{'---|' * len(names)}", *body]


def _grouped(rows: Iterable[Saved], key: Callable[[Saved], Any]) -> dict[Any, list[Saved]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _cliffs(sweep: Saved) -> Iterator[Row]:
    for (batch, time), (larger, its_time) in itertools.pairwise(sweep["figures"].items()):
        if time > (1 + NOISE) * its_time:
            labels = sweep["labels"] | {"batch": batch, "next batch": larger}
            yield Row(labels, {"time": time, "next time": its_time}, {"ratio": time / its_time})


def tables(rows: list[Saved]) -> str:
    lines = []
    for (device, part), saved in _grouped(rows, lambda row: (row["device"], row["part"])).items():
        if part == "cliffs":
            shown = [cliff for sweep in saved for cliff in _cliffs(sweep)]
        else:
            shown = [Row._make(row[field] for field in Row._fields) for row in saved]
        lines += f"## {CAPTIONS[part]} ({device})", "", *_grouped(saved, lambda row: row["machine"])
        lines += "", *(markdown(list(map(cells_of, shown))) if shown else ["None."]), ""
    return "\n".join(lines)


def _speed_by_batch(axes: Any, rows: list[Saved]) -> None:
    rows = sorted(rows, key=lambda row: row["labels"]["batch"])
    baseline = next(name for name in ("fp32", "fp16", "bf16") if name in rows[0]["figures"])
    for number, (name, label) in enumerate(PLOTTED.items()):
        if timed := [row for row in rows if name in row["figures"]]:
            speeds = [row["figures"][baseline] / row["figures"][name] for row in timed]
            style = {"color": f"C{number}", "linewidth": 1.3 if number else 2.6, "markersize": 4}
            axes.plot([row["labels"]["batch"] for row in timed], speeds, "o-", label=label, **style)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1, label=baseline)
    axes.set(ylabel=f"speed, times {baseline}", ylim=(0, None))


def _time_by_batch(axes: Any, sweeps: list[Saved]) -> None:
    for sweep in sweeps:
        label = "{format}, {dtype}".format(**sweep["labels"])
        axes.plot(
            list(map(int, sweep["figures"])), list(sweep["figures"].values()), ".-", label=label
        )
    axes.set(ylabel="microseconds", ylim=(0, None))


def _title(row: Saved) -> str:
    threads = f", threads: {row['labels']['threads']}" if "threads" in row["labels"] else ""
    return f"{row['labels']['weight']} layer, {row['machine'].partition(';')[0]}{threads}"


def _draw(draw: Callable[..., None], panels: list[list[Saved]], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6.4 * columns, 3.6 * rows), layout="constrained")
    for number, panel in enumerate(panels, 1):
        draw(axes := figure.add_subplot(rows, columns, number), panel)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(title=_title(panel[0]), xlabel="batch size")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=100)


def plot(rows: list[Saved], folder: Path) -> None:
    """The headline is the first NF4 layer that was measured, on a GPU if any was."""
    by_part = _grouped(
        sorted(rows, key=lambda row: row["device"] == "cpu"), lambda row: row["part"]
    )
    if layers := list(_grouped(by_part["nf4"], _title).values()):
        _draw(_speed_by_batch, layers[:1], folder / "headline.png")
        _draw(_speed_by_batch, layers, folder / "nf4.png")
    if sweeps := list(_grouped(by_part["cliffs"], _title).values()):
        _draw(_time_by_batch, sweeps, folder / "cliffs.png")
