"""Time the LLM.int8 layer, at threshold 6, beside bitsandbytes and the unquantized layer.

Times are microseconds a call. A ratio is the other's time over nybble's: above 1, nybble is faster.
The input has 8 outlier columns; in "all outliers" every column is one.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

import nybble

import harness

SHAPES = {"cpu": (4096, 4096), "cuda": (14336, 4096)}
BATCHES = {"cpu": [1, 16, 256], "cuda": [1, 16, 64, 256, 4096]}
OUTLIER_COLUMNS = 8


def int8_layers(library: Any, weight: Tensor) -> list[Any]:
    rows, columns = weight.shape
    layer = library.nn.Linear8bitLt(columns, rows, False, False, threshold=6.0, device="meta")
    layer.weight = library.nn.Int8Params(weight.cpu(), requires_grad=False).to(weight.device)
    return [copy.deepcopy(layer).eval() for _ in range(harness.copies_for(weight.numel()))]


def calls(layers: list[Any], x: Tensor) -> list[harness.Call]:
    return [functools.partial(layer, x) for layer in layers]


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--shape", type=int, nargs=2, metavar=("OUT", "IN"))
    options = parser.parse_args()
    device, bnb, results = torch.device(options.device), harness.peer(), harness.Results()
    harness.describe_machine(device)
    on_cpu = device.type == "cpu"
    dtype = torch.float32 if on_cpu else torch.float16
    rows, columns = options.shape or SHAPES[device.type]
    weight = torch.randn(rows, columns, device=device, dtype=dtype) * 0.02
    dense, ours = harness.dense_layers(weight), int8_layers(nybble, weight)
    theirs = None if bnb is None else int8_layers(bnb, weight)

    for labels in harness.thread_counts(options):
        for batch in options.batches or BATCHES[device.type]:
            x = torch.randn(batch, columns, device=device, dtype=dtype)
            x[:, torch.randperm(columns)[:OUTLIER_COLUMNS]] += 20
            contenders = {
                "unquantized": calls(dense, x),
                "nybble": calls(ours, x),
                "all outliers": calls(ours, x + 20),
            }
            if not on_cpu:
                contenders["nybble eager"] = contenders["nybble"]
            if theirs is not None:
                contenders["bnb"] = calls(
                    theirs, x
                )  # it waits for the host, so no graph can hold it
            times = harness.measure(contenders, device, eager=["nybble eager", "bnb"])
            ratios = {
                "x unquantized": times["unquantized"] / times["nybble"],
                "x unquantized (all outliers)": times["unquantized"] / times["all outliers"],
            }
            if theirs is not None:
                ratios["x bnb"] = times["bnb"] / times.get("nybble eager", times["nybble"])
            results.add(labels | {"batch": batch}, times, ratios)
    results.save(options.json)


if __name__ == "__main__":
    main()
