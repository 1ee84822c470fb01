"""KL divergence against size: llama.cpp's files, nybble's of the same sizes, and bitsandbytes' NF4.

Both calibrate on nybble's built-in text. Models that are in the folder already are not made again.
"""

import argparse
import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf_files
import reviews
import torch

import nybble
from nybble.cli import main as command
from nybble.models.calibrate import texts
from nybble.models.calibrate.batches import CALIBRATION_TOKENS, make_batch
from nybble.models.evaluate.evaluation import log_probabilities
from nybble.models.evaluate.size_plot import Point, plot_sizes
from nybble.models.evaluate.stored import stored_bytes
from nybble.models.hub.sources import Source

import harness


def contenders(
    options: argparse.Namespace, reference: Any, tokenizer: Any
) -> Iterator[tuple[str, str, int, Any]]:
    """Yield labels, kinds, sizes and models. Each of nybble's follows the one that it must beat."""

    def by_nybble(name: str, *flags: str) -> tuple[int, Any]:
        if not (folder := options.out / name).exists():
            arguments = "quantize", options.model, str(folder), "--device", options.device, *flags
            if command(list(arguments)):
                raise RuntimeError(f"{folder} could not be made")
        model = nybble.load_model(folder, device=options.device).model.float()
        return stored_bytes(Source(str(folder))), model

    @functools.cache
    def importance() -> dict[str, torch.Tensor]:
        batch = make_batch(reference, texts.CALIBRATION_TEXT, tokenizer, CALIBRATION_TOKENS)
        return gguf_files.importance_matrix(reference, batch.first)

    for kind in options.kinds:
        if not (file := options.out / f"{kind}.gguf").exists():
            gguf_files.write(reference, kind, file, importance())
        size = file.stat().st_size
        yield kind, "llama.cpp", size, gguf_files.read_into(copy.deepcopy(reference), file)
        yield f"--size {size / 1e6:.0f}MB", "nybble", *by_nybble(f"as {kind}", "--size", str(size))
    yield "NF4", "bitsandbytes", *by_nybble("NF4", "--method", "absmax")
    for method in options.methods:
        yield f"NF4 by {method}", "nybble, NF4", *by_nybble(f"NF4 by {method}", "--method", method)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+", default=[texts.EVALUATION_TEXT])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--kinds", nargs="*", default=["IQ2_M", "Q3_K_M", "Q4_K_M"])
    parser.add_argument("--methods", nargs="*", default=[], help="also make NF4 by these")
    parser.add_argument("--reviews", type=Path, metavar="FOLDER", help="see reviews.py")
    parser.add_argument("--out", type=Path, default=Path("build/sizes"), metavar="FOLDER")
    options = parser.parse_args()
    options.out /= Path(options.model).name
    options.out.mkdir(parents=True, exist_ok=True)
    reference, tokenizer, _ = nybble.load_model(options.model, None, options.device, quiet=True)
    reference.float()

    windows = {
        path: texts.leading_windows(
            texts.read_documents(path), tokenizer, reference, options.tokens
        )
        for path in options.text
    }

    @torch.no_grad()
    def predictions(model: Any, path: Path) -> torch.Tensor:
        return torch.cat([log_probabilities(model, window, "a model") for window in windows[path]])

    def task_score(model: Any) -> dict[str, float]:
        folder = options.reviews
        return {"reviews": reviews.accuracy(model, tokenizer, folder)} if folder else {}

    results = harness.Results()
    results.add({"model": "float32"} | task_score(reference), {}, {})
    exact = {path: predictions(reference, path) for path in options.text}
    points: dict[Path, list[Point]] = {path: [] for path in options.text}
    for label, kind, size, model in contenders(options, reference, tokenizer):
        row = {"model": label, "MB": round(size / 1e6, 1)}
        for path, logs in exact.items():
            kl = float(logs.exp().mul_(logs - predictions(model, path)).sum(1).mean())
            points[path].append(Point(label, kind, size, kl))
            row[f"KL, {path.name}"] = round(kl, 4)
        results.add(row | task_score(model), {}, {})
        del model  # or it would stay while the next is made
    for path, found in points.items():
        plot_sizes(found, f"{options.out.name} on {path.name}", options.out / f"{path.stem}.png")
    results.save(options.json)


if __name__ == "__main__":
    main()
