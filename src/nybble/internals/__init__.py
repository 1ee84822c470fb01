"""The private APIs of our dependencies, each with a check and a slower public way.

There is one module for each dependency, and no other module of nybble uses such an API.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def checked(what: str, private: Callable[[], T], public: T) -> T:
    """Return what `private` returns, or else warn and return `public`.

    `private` looks the API up, tries it, and raises if it has changed. It must run none of
    nybble's other code, whose own errors would be taken for a change of the dependency.
    """
    try:
        return private()
    except Exception as error:
        warnings.warn(
            f"nybble cannot use {what} in this version, and takes a slower way; a newer nybble "
            f"may know it ({type(error).__name__}: {error})",
            RuntimeWarning,
            stacklevel=2,
        )
        return public


def expect(condition: object) -> None:
    """Fail a check. Unlike `assert`, this also works under `python -O`."""
    if not condition:
        raise RuntimeError("it does not behave as it used to")
