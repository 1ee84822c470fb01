"""Show versions, devices and backends, and check each backend against the reference."""

import argparse
import json
import sys
from typing import Any

import torch

from nybble.cli.arguments import positive
from nybble.cli.tables import table
from nybble.diagnostics import diagnose
from nybble.diagnostics.report import DEFAULT_SHAPE
from nybble.diagnostics.speeds import measure_speeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--speeds",
        action="store_true",
        help="also check and time the main kernels beside PyTorch's, on a weight of --shape",
    )
    parser.add_argument(
        "--shape",
        nargs=3,
        type=positive,
        default=DEFAULT_SHAPE,
        metavar=("BATCH", "OUT", "IN"),
        help="show the kernels that each format takes for this product; default: 1 4096 4096",
    )


def run(arguments: argparse.Namespace) -> int:
    report = diagnose(tuple(arguments.shape))
    if not arguments.json:
        print(_as_text(report), flush=True)
    if arguments.speeds:
        _add_speeds(report, is_shown=not arguments.json)
    if arguments.json:
        print(json.dumps(report, indent=2), flush=True)
    for problem in report["problems"]:
        print(f"nybble: error: {problem}", file=sys.stderr)
    return 0 if report["ok"] else 1


def _add_speeds(report: dict[str, Any], is_shown: bool) -> None:
    """Each line is shown as it comes, in case a driver ends the process."""
    device = torch.device("cpu")
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        device = torch.device(accelerator.type, torch.accelerator.current_device_index())
    report["speeds"], (_, rows, columns) = [], report["shape"]

    def show(work: str, *cells: str) -> None:
        if is_shown:
            print(f"{work:30}", *(f"{cell:>9}" for cell in cells), flush=True)

    show(f"\nMicroseconds on {device}, for a weight of {rows} x {columns}:")
    show("work", "nybble", "PyTorch", "speed-up", "baseline")
    for row in measure_speeds(device, rows, columns):
        report["speeds"].append(row)
        if "fault" in row:
            report["problems"].append(f"{row['work']} on {device}: {row['fault']}")
            show(row["work"], "failed")
        else:
            ours, theirs = row["nybble"], row["pytorch"]
            show(
                row["work"], f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}", row["baseline"]
            )
    report["ok"] = not report["problems"]


def _as_text(report: dict[str, Any]) -> str:
    backends = report["backends"]
    forced = {report["forced_backend"]: " (forced by NYBBLE_BACKEND)"}
    sections = [
        [[name, version or "not installed"] for name, version in report["versions"].items()],
        [["device", "name"], *map(list, report["devices"].items())],
        [["backend", "state"]]
        + [[name, found["detail"] + forced.get(name, "")] for name, found in backends.items()],
        [["op", *backends]]
        + [
            [op, *(status.replace("unavailable", "-") for status in statuses.values())]
            for op, statuses in report["ops"].items()
        ],
        [["format", "device", "plan for batch {}, weight {} x {}".format(*report["shape"])]]
        + [
            [name, device, plan]
            for device, plans in report["plans"].items()
            for name, plan in plans.items()
        ],
        [["AdamW8bit", "device", "loss"]]
        + [
            [name, device, " -> ".join(f"{loss:.3f}" for loss in losses)]
            for name, found in backends.items()
            for device, losses in found["losses"].items()
        ],
    ]
    verdict = (
        ["Every available backend agrees with the reference, and learns."] if report["ok"] else []
    )
    return "\n\n".join([*map(table, sections), *verdict])
