"""Talking to the machine."""

import shlex
import subprocess

import torch
from torch import Tensor


def execute_and_return(command_string: str) -> tuple[str, str]:
    """Run a command, without a shell, and return its stdout and stderr, stripped."""
    done = subprocess.run(shlex.split(command_string), capture_output=True, text=True, check=False)
    return done.stdout.strip(), done.stderr.strip()


def sync_gpu(t: Tensor) -> None:
    """Wait for the work on the device of `t`, of any shape and dtype, if that is a GPU."""
    if t.device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(t.device)
