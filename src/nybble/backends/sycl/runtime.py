"""Loading a SYCL runtime, and the launcher that was built for it. Another one would crash."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path

from nybble.backends.native.declarations import find_built
from nybble.errors import BackendError, BackendMissing

# By the runtime's major version: 8 is oneAPI 2025, and 9 is oneAPI 2026. The newest comes first.
_MAJOR_VERSIONS = range(15, 7, -1)


def launchers() -> dict[str, Path]:
    """Return the launchers that were built, by the soname of their runtime."""
    paths = {
        f"libsycl.so.{major}": find_built(f"libnybble_sycl_launcher_{major}.so")
        for major in _MAJOR_VERSIONS
    }
    return {name: path for name, path in paths.items() if path is not None}


@functools.cache
def load_runtime() -> str:
    """Return the soname of the runtime. PyTorch's `xpu` build has loaded its own by now."""
    if not (built := launchers()):
        raise BackendError("its launcher is gone; reinstall nybble")
    # PyPI's intel-opencl-rt, the CPU device, cannot register itself with OpenCL.
    if (cpu_driver := Path(sys.prefix, "lib", "libintelocl.so")).exists():
        os.environ.setdefault("OCL_ICD_FILENAMES", str(cpu_driver))
    loaded = _loaded_runtimes()
    if len(set(loaded.values())) > 1:
        raise BackendError(
            f"this process has loaded several SYCL runtimes ({', '.join(loaded)}); "
            "leave only PyTorch's on the library path"
        )
    for path, name in loaded.items():
        if name not in built:
            raise BackendError(
                f"it was built for {' and '.join(built)}, but this process has loaded {path}; "
                "build it for that runtime, as docs/sycl.md describes"
            )
    name = next(iter(loaded.values())) if loaded else _load_one_of(list(built))
    try:
        ctypes.CDLL(str(built[name]))
    except OSError as error:
        raise BackendError(f"cannot load its launcher for {name}: {error}") from error
    return name


def _load_one_of(names: list[str]) -> str:
    # The compiler's own, if nybble was built here; PyPI's intel-sycl-rt; any on the library path.
    record = find_built("sycl_runtime.txt")
    candidates = [Path(record.read_text().strip())] if record else []
    candidates += [*(Path(sys.prefix, "lib", name) for name in names), *map(Path, names)]
    causes = []
    for candidate in candidates:
        try:
            ctypes.CDLL(str(candidate))
        except OSError as error:
            causes.append(str(error))
        else:
            return candidate.name
    if not any(candidate.exists() for candidate in candidates):
        raise BackendMissing(
            "there is no SYCL runtime; it comes with PyTorch's xpu build, and as intel-sycl-rt"
        )
    raise BackendError(f"its runtime cannot be loaded: {'; '.join(causes)}")


def _loaded_runtimes() -> dict[str, str]:
    """Return the path and the soname of each SYCL runtime in this process."""
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    return dict(re.findall(r"(/.*/(libsycl\.so\.\d+)[.\d]*)", mappings))
