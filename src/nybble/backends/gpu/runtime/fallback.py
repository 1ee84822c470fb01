"""Kernels that cannot be built here, or cannot run on this GPU. Slower ones do their work."""

import copy
import functools
import os
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import torch

from nybble.backends import Planner, nvidia, reference
from nybble.backends.plan import Plan
from nybble.errors import BackendError, BuildError

unusable: set[str] = set()


def attempt(kernel: str, planner: Planner, plan: Plan, *args: Any) -> bool:
    """Return whether `planner` could add its steps. If not, `plan` is as it was."""
    if kernel in unusable:
        return False
    before = {name: copy.copy(value) for name, value in vars(plan).items()}
    try:
        planner(plan, *args)
    except BuildError as error:
        vars(plan).update(before)
        unusable.add(kernel)
        message = f"nybble cannot build its {kernel} kernel, and is using a slower one: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return kernel not in unusable


def check_toolchain() -> None:
    """Triton compiles a small Python extension before its first launch."""
    if sys.platform != "linux" or not torch.accelerator.is_available():
        return
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        raise BackendError(
            f"Triton needs a C compiler, and there is no {' or '.join(names)}; install one "
            "(on Debian and Ubuntu: apt install gcc), or name it in CC"
        )
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        raise BackendError(
            "Triton needs Python.h; install Python's headers "
            "(on Debian and Ubuntu: apt install python3-dev)"
        )


def or_reference(kernel: str, planner: Planner) -> Planner:
    """Return a planner that leaves a GPU which is too old to PyTorch's operations."""

    def choose(plan: Plan, *args: Any) -> None:
        if 0 < nvidia.capability(plan.device) < nvidia.OLDEST:
            _warn_of_age(plan.device)
            plan.backend = "reference"
            return reference.load().kernels[kernel](plan, *args)
        return planner(plan, *args)

    return choose


@functools.cache
def _warn_of_age(device: torch.device) -> None:
    warnings.warn(
        f"nybble's kernels need sm_{nvidia.OLDEST} (Turing) or later, but {device} is "
        f"sm_{nvidia.capability(device)}; it uses PyTorch's operations there, which are slower",
        RuntimeWarning,
        stacklevel=1,
    )
