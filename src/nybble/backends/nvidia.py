"""Which of NVIDIA's architectures a GPU counts as."""

import functools
import os

import torch

from nybble.errors import BackendError

OLDEST = 75
# `NYBBLE_GPU_ARCH` may name one of these, so that a newer GPU runs the code that is made for it.
STAND_INS = {f"sm_{number}": number for number in (75, 80, 86, 89)}


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def own_capability(device: torch.device) -> int:
    """Return a number such as 86 for sm_86, or 0 for a device that is not NVIDIA's."""
    major, minor = torch.cuda.get_device_capability(device) if is_nvidia(device) else (0, 0)
    return 10 * major + minor


@functools.cache
def capability(device: torch.device) -> int:
    """Like `own_capability`, but `NYBBLE_GPU_ARCH` may lower it."""
    own, name = own_capability(device), os.environ.get("NYBBLE_GPU_ARCH")
    if not own or not name or name == f"sm_{own}":
        return own
    if STAND_INS.get(name, own) >= own:
        names = ", ".join(name for name, number in STAND_INS.items() if number < own) or "no other"
        raise BackendError(f"NYBBLE_GPU_ARCH is {name!r}, but this sm_{own} GPU can run {names}")
    return STAND_INS[name]
