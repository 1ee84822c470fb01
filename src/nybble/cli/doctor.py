"""Show versions, devices and backends, and check each backend against the reference."""

import argparse
import json
import sys
from typing import Any

from nybble.cli.arguments import positive
from nybble.cli.tables import table
from nybble.diagnostics import diagnose
from nybble.diagnostics.report import DEFAULT_SHAPE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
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
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report), flush=True)
    for problem in report["problems"]:
        print(f"nybble: error: {problem}", file=sys.stderr)
    return 0 if report["ok"] else 1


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
