"""Run the speed benchmarks, and write their raw rows, tables and plots to a folder.

Each job has its own process, so that a failure loses no other. On a GPU all rehearse at once, which
compiles their kernels in parallel, and are then timed one at a time. The benchmarks import nybble
by the module paths of its first release, so that they can time any release.
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import json
import multiprocessing
import shutil
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import report

LLAMA_LAYERS = [(14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096)]
ODD_LAYERS = [(5000, 4160), (4099, 4100)]
# In the order in which they run. The function yields `report.Row`s.
PARTS = {
    "nf4": "four_bit.rows",
    "nf4-bf16": "four_bit.rows",
    "int8": "int8.rows",
    "groups": "groups.rows",
    "host": "host.rows",
    "quantize": "blockwise.rows",
    "optimizer": "optimizer.rows",
    "smollm": "generate.smollm_rows",
    "decoder": "decoder.rows",
    "decoder-step": "decoder.step_rows",
    "cpu-decoder": "cpu_decoder.rows",
    "cpu-decoder-error": "cpu_decoder.error_rows",
    "cpu-decoder-memory": "cpu_decoder.memory_rows",
    "cpu-experts": "cpu_decoder.mixture_rows",
    "cpu-gradient": "cpu_training.gradient_rows",
    "cpu-qlora": "cpu_training.step_rows",
    "cpu-experts-tuning": "cpu_training.mixture_rows",
    "graph": "generate.graph_rows",
    "compiled": "generate.compiled_rows",
    "first-use": "generate.first_use_rows",
    "cliffs": "cliffs.rows",
    "dropin": "dropin.rows",
    "qlora": "training.qlora_rows",
    "eight-bit": "training.eight_bit_rows",
    "longest": "training.longest_rows",
    "full": "training.full_rows",
    "experts": "experts.rows",
    "all-experts": "experts.whole_rows",
}
ON_CPU = ["nf4", "nf4-bf16", "int8", "host", "quantize", "optimizer", "smollm"]
# These take minutes, or most of an H100's memory.
ON_REQUEST = ["compiled", "decoder-step", "qlora", "longest", "full", "experts", "all-experts"]
ON_REQUEST += ["groups"]
ON_GPU = [x for x in PARTS if x not in ("nf4-bf16", "smollm", *ON_REQUEST) and "cpu" not in x]
# Seconds. On a CPU without VNNI, one row of bitsandbytes' int8 layer takes minutes.
CPU_PATIENCE, GPU_PATIENCE = 900, 120


class Job(NamedTuple):
    part: str
    arguments: tuple[Any, ...] = ()


def jobs_of(part: str, options: argparse.Namespace) -> list[Job]:
    shapes = options.shape or ([(4096, 4096)] if options.device == "cpu" else None)
    if part in ("nf4", "nf4-bf16"):
        dtype = "float32" if (part, options.device) == ("nf4", "cpu") else report.HALF
        return [Job(part, (shape, dtype)) for shape in shapes or [*LLAMA_LAYERS, (28672, 8192)]]
    if part in ("int8", "groups"):
        return [Job(part, (shape,)) for shape in shapes or LLAMA_LAYERS[:1]]
    if part == "cliffs":
        groups = [shapes] if shapes else [LLAMA_LAYERS[::2], ODD_LAYERS]
        kinds = itertools.product(("NF4", "int8"), ("bfloat16", "float16"), groups)
        return [Job(part, kind) for kind in kinds]
    return [Job(part)]


def work(job: Job, options: argparse.Namespace, pipe: Any) -> None:
    """Send None when ready, wait for the turn, and then send the rows and another None."""
    import torch  # here, so that the other processes need not wait for the first to import it

    import harness

    module, name = PARTS[job.part].split(".")
    rows, device = getattr(importlib.import_module(module), name), torch.device(options.device)
    if device.type != "cpu":
        harness.is_rehearsal = True
        try:
            list(rows(options, *job.arguments))
        except Exception:  # such as a GPU too small for all jobs at once
            traceback.print_exc()
        harness.is_rehearsal = False
        gc.collect()
        torch.get_device_module(device).empty_cache()
    pipe.send(None)
    pipe.recv()
    for row in rows(options, *job.arguments):
        where = {"device": device.type, "machine": harness.machine(device)}
        pipe.send({"part": job.part, **where, **row._asdict()})
    pipe.send(None)


def received(pipe: Any, patience: float) -> Any:
    if not pipe.poll(max(patience, 0)):
        raise TimeoutError("it has not answered in time")
    return pipe.recv()


def measured(jobs: list[Job], options: argparse.Namespace, failed: list[Job]) -> Iterator[Any]:
    context, start, workers = multiprocessing.get_context("spawn"), time.monotonic(), []
    for job in jobs:
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(job, options, theirs))
        process.start()
        theirs.close()
        workers.append((job, process, ours))

    @contextlib.contextmanager
    def attempt(job: Job, process: Any, success: str) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            process.kill()
            failed.append(job)
            success = f"FAILED: {str(error) or 'it has stopped'}"
        seconds = time.monotonic() - start
        print(f"{seconds:4.0f} s:", job.part, *job.arguments, success, file=sys.stderr)

    try:
        for job, process, pipe in workers:
            with attempt(job, process, "is ready"):
                received(pipe, start + options.patience - time.monotonic())
        for job, process, pipe in workers:
            if job not in failed:
                with attempt(job, process, "is done"):
                    pipe.send(None)
                    while (row := received(pipe, options.patience)) is not None:
                        yield row
                process.kill()  # sooner than it would unload its libraries
                process.join()
    finally:
        for _, process, _ in workers:
            process.kill()
            process.join()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"{', '.join(PARTS)}; default: {', '.join(ON_GPU)}, or on the CPU {', '.join(ON_CPU)}",
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    parser.add_argument(
        "--rows",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="start from saved rows, of which later ones win, and measure only the named parts",
    )
    parser.add_argument("--device", default="cuda" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="on the CPU")
    parser.add_argument("--batches", type=int, nargs="+", help="of nf4, int8, groups and cliffs")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("OUT", "IN"))
    parser.add_argument("--paged", action="store_true", help="also time state in host memory")
    parser.add_argument(
        "--patience",
        type=float,
        metavar="S",
        help=f"end a job that is silent so long; default: GPU {GPU_PATIENCE}, CPU {CPU_PATIENCE}",
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if not options.parts and not options.rows:
        options.parts = ON_CPU if options.device == "cpu" else ON_GPU
    if options.patience is None:
        options.patience = CPU_PATIENCE if options.device == "cpu" else GPU_PATIENCE
    return options


def main() -> None:
    options, failed = parse(), []
    lines = [line for path in options.rows for line in path.read_text().splitlines()]
    rows = report.merged(map(json.loads, lines))
    jobs = [job for part in options.parts for job in jobs_of(part, options)]
    options.out.mkdir(parents=True, exist_ok=True)
    with (options.out / "rows.jsonl").open("w", buffering=1) as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
        for together in [[job] for job in jobs] if options.device == "cpu" else [jobs]:
            for row in measured(together, options, failed):
                print(json.dumps(row), file=file)
                rows.append(row)
    rows = report.merged(rows)
    (options.out / "tables.md").write_text(tables := report.tables(rows))
    print(tables, flush=True)
    report.plot(rows, options.out)
    if failed:
        sys.exit(f"failed: {', '.join(dict.fromkeys(job.part for job in failed))}")


if __name__ == "__main__":
    main()
