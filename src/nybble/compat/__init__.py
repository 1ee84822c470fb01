"""Standing in for bitsandbytes.

`site/` holds a package and metadata of that name. With it first on the path, Python and the
libraries that look for bitsandbytes find nybble, and nothing is imported before they ask. The
metadata is an `.egg-info`, because a wheel may hold no `.dist-info` but its own.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path

from nybble.compat.experts import OPTION as _EXPERTS

__all__ = ["environment", "install", "is_installed"]

_SITE = Path(__file__).with_name("site")
# Where libraries remember whether they have found bitsandbytes.
_CACHED_CHECKS = {
    "transformers.utils.import_utils": ("is_bitsandbytes_available",),
    "peft.import_utils": ("is_bnb_available", "is_bnb_4bit_available"),
}


def is_installed() -> bool:
    """Return whether `import bitsandbytes` gives nybble."""
    if "bitsandbytes" in sys.modules:
        origin = getattr(sys.modules["bitsandbytes"], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec("bitsandbytes"), "origin", None)
    return origin is not None and Path(origin).parent.parent == _SITE


def install(*, experts: bool = False) -> None:
    """Make `import bitsandbytes`, and its package metadata, resolve to nybble in this process.

    Call it before importing transformers, peft, accelerate or diffusers. With `experts`, a
    `BitsAndBytesConfig` also quantizes the fused experts of a mixture.
    """
    if experts:
        os.environ[_EXPERTS] = "1"
    if is_installed():
        return
    if sys.modules.get("bitsandbytes") is not None:
        raise RuntimeError(
            "the original bitsandbytes has been imported already, perhaps by peft or diffusers. "
            "Call nybble.compat.install() before any other import, or start the program with "
            "`nybble run`."
        )
    sys.modules.pop("bitsandbytes", None)
    sys.path.insert(0, str(_SITE))
    importlib.invalidate_caches()
    if not is_installed():
        sys.path.remove(str(_SITE))
        raise RuntimeError(
            "an import hook claims bitsandbytes; uninstall its editable installation"
        )
    for module, checks in _CACHED_CHECKS.items():
        for check in checks:
            getattr(getattr(sys.modules.get(module), check, None), "cache_clear", lambda: None)()
    if not getattr(
        sys.modules.get("diffusers.utils.import_utils"), "_bitsandbytes_available", True
    ):
        warnings.warn(
            "diffusers was imported before nybble.compat.install(), and will not find bitsandbytes",
            stacklevel=2,
        )


def environment(*, experts: bool = False) -> dict[str, str]:
    """Return this process's environment, changed so that Python started in it finds nybble."""
    others = [item for item in os.environ.get("PYTHONPATH", "").split(os.pathsep) if item]
    paths = dict.fromkeys([str(_SITE), *others])
    options = {_EXPERTS: "1"} if experts else {}
    return os.environ | options | {"PYTHONPATH": os.pathsep.join(paths)}
