"""The benchmark command keeps, merges and shows its rows. No time is judged here."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "benchmarks/run.py"


def run(folder, *arguments):
    command = [sys.executable, SCRIPT, *arguments, "--device", "cpu", "--out", folder]
    return subprocess.run(command, capture_output=True, text=True)


def saved(path, part, labels, figures):
    row = {"part": part, "device": "cuda", "machine": "GPU; PyTorch", "labels": labels}
    with path.open("a") as file:
        print(json.dumps(row | {"figures": figures, "ratios": {}}), file=file)


def test_saved_rows_are_merged_and_drawn(tmp_path):
    old, new = tmp_path / "old.jsonl", tmp_path / "new.jsonl"
    for path, batch, time in ((old, 1, 30.0), (old, 2, 21.0), (new, 1, 20.0)):
        saved(path, "nf4", {"weight": "8 x 8", "batch": batch}, {"bf16": 40.0, "nybble": time})
    sweep = {"1": 10.2, "2": 10.0, "3": 15.0, "4": 12.0}
    saved(old, "cliffs", {"format": "NF4", "dtype": "float16", "weight": "8 x 8"}, sweep)
    assert run(tmp_path / "out", "--rows", old, new).returncode == 0
    tables = (tmp_path / "out/tables.md").read_text().splitlines()
    assert [line for line in tables if "8 x 8" in line] == [
        "| 8 x 8 | 1 | 40.0 | 20.0 |",
        "| 8 x 8 | 2 | 40.0 | 21.0 |",
        "| NF4 | float16 | 8 x 8 | 3 | 4 | 15.0 | 12.0 | 1.25 |",
    ]
    pictures = {path.name for path in tmp_path.glob("out/*.png")}
    assert pictures == {"headline.png", "nf4.png", "cliffs.png"}


def test_a_failed_job_loses_no_other(tmp_path):
    shapes = "--shape", "-1", "64", "--shape", "64", "64"
    result = run(tmp_path, "int8", *shapes, "--batches", "2", "--threads", "1")
    assert result.returncode == 1
    assert "failed: int8" in result.stderr
    row = json.loads((tmp_path / "rows.jsonl").read_text())
    assert row["labels"] == {"weight": "64 x 64", "threads": 1, "batch": 2}
    assert row["ratios"]["x fp32"] == row["figures"]["fp32"] / row["figures"]["nybble"]
