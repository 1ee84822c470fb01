"""Loading the SYCL runtime that the libraries were built for. Another one would crash them."""

import ctypes
import os
import re
import sys
from pathlib import Path

from nybble.backends.native.declarations import find_built
from nybble.errors import BackendError


def load_runtime() -> None:
    record = find_built("sycl_runtime.txt")
    if record is None:
        raise BackendError("the record of its runtime, sycl_runtime.txt, is gone; reinstall nybble")
    built_with = Path(record.read_text().strip())
    # PyPI's intel-opencl-rt, the CPU device, cannot register itself with OpenCL.
    if (cpu_driver := Path(sys.prefix, "lib", "libintelocl.so")).exists():
        os.environ.setdefault("OCL_ICD_FILENAMES", str(cpu_driver))
    loaded = _loaded_runtimes()
    for path, name in loaded.items():
        if name != built_with.name:
            raise BackendError(
                f"it was built for {built_with.name}, but this process has loaded {path}; rebuild "
                "nybble with the oneAPI release of that runtime, which for Intel GPUs is PyTorch's"
            )
    if loaded:
        return
    # The compiler's own; the one in PyPI's intel-sycl-rt; any on the library path.
    causes = []
    for candidate in (built_with, Path(sys.prefix, "lib", built_with.name), built_with.name):
        try:
            ctypes.CDLL(str(candidate))
        except OSError as error:
            causes.append(str(error))
        else:
            return
    raise BackendError(f"its runtime cannot be loaded: {'; '.join(causes)}")


def _loaded_runtimes() -> dict[str, str]:
    """Return the path and the soname of each SYCL runtime in this process."""
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    return dict(re.findall(r"(/.*/(libsycl\.so\.\d+)[.\d]*)", mappings))
