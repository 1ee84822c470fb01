"""Measure which kernels are the fastest on this GPU, and use them from now on."""

import argparse
import sys

import torch

from nybble.errors import BackendError
from nybble.ops.selection import load_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=int, default=0, metavar="N", help="its number; default: 0")


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.gpu < (count := torch.cuda.device_count()):
        raise BackendError(f"there is no GPU {arguments.gpu} to tune; PyTorch sees {count}")
    load_backend("triton")
    from nybble.backends.gpu.runtime import choices
    from nybble.diagnostics.tuning import findings

    device, chosen, is_sound = torch.device("cuda", arguments.gpu), dict[str, str](), True
    print(f"Measuring on the {torch.cuda.get_device_name(device)}, for about a minute.", flush=True)
    with torch.cuda.device(device):
        for key, usual, best, time, wrong in findings(device):
            gain = f", and {time:.0f} with {best}" if best else ""
            print(f"{key}: {usual:.0f} microseconds{gain}", flush=True)
            chosen |= {key: best} if best else {}
            for name in wrong:
                is_sound = False
                print(f"nybble: error: {key}: the {name} kernel is wrong", file=sys.stderr)
    try:
        print(f"Saved {len(chosen)} choices to {choices.store(device, chosen)}")
    except OSError as error:
        raise BackendError(f"cannot save the choices ({error}); set NYBBLE_CACHE") from error
    return 0 if is_sound else 1
