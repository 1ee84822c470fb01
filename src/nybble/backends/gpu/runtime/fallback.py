"""Kernels that this installation cannot build. Others do their work, more slowly."""

import copy
import warnings
from typing import Any

from nybble.backends import Planner
from nybble.backends.plan import Plan
from nybble.errors import BuildError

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
