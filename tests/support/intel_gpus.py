"""Compile the Intel build's kernels for real GPUs with ocloc, and read their machine code.

    python -m support.intel_gpus MODULES [GPU ...]

MODULES is the build's folder of SPIR-V. OCLOC names the compiler, if it is not on the path.
"""

import argparse
import concurrent.futures
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# By ocloc's name: the columns of a tile of its matrix units. Meteor Lake has none.
GPUS = {"acm-g10": 8, "bmg-g21": 16, "lnl-m": 16, "pvc": 16, "mtl-h": 0}
# As the launcher gives them.
OPTIONS = "-ze-fp32-correctly-rounded-divide-sqrt -ze-opt-greater-than-4GB-buffer-required"
# The general kernel for quantized optimizer state is two registers over on Meteor Lake.
ALLOWED_SPILLS = {("mtl-h", "step_chunks<true>"): 64}
MOST_LOCAL_MEMORY = 64 << 10
FLOAT64_CAPABILITY = struct.pack("<2I", 2 << 16 | 17, 10)  # the instruction in SPIR-V


class Kernel(NamedTuple):
    path: Path
    name: str
    lanes: int

    @classmethod
    def of(cls, path):
        mangled = re.search(rb"_ZTSN6nybble6Kernel\w+", path.read_bytes())[0]
        name = subprocess.check_output(["c++filt", mangled], text=True)
        name = re.sub(r"nybble::|\(anonymous namespace\)::", "", name)
        lanes, body = re.search(r"Kernel<\w+, \d+, (\d+), \d+, (.*)", name).groups()
        return cls(path, body, int(lanes))

    @property
    def is_on_units(self):
        return "JointMatrices" in self.name

    def runs_on(self, gpu):
        if "TwinMatrices" in self.name:  # the one with a small patch serves GPUs that have no units
            return GPUS[gpu] == 0 and re.match(r"tiled_int8<[^(]*, 2, 1>\(", self.name)
        return not self.is_on_units or self.lanes == GPUS[gpu]


def faults_of(kernel, gpu):
    with tempfile.TemporaryDirectory() as folder:
        command = [os.environ.get("OCLOC", "ocloc"), "compile", "-spirv_input", "-device", gpu]
        dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": folder}
        options = OPTIONS + " -ze-opt-large-register-file" * kernel.is_on_units
        result = subprocess.run(
            [*command, "-file", kernel.path, "-options", options, "-out_dir", folder],
            env=os.environ | dump,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            return [f"does not compile: {result.stdout}{result.stderr}"]
        code = "".join(path.read_text() for path in Path(folder).glob("*.asm"))
        record = next(Path(folder).glob("*.bin")).read_bytes()

    def number(field):
        # The kernel's record comes first. One for the table of constants may follow.
        found = re.search(rf"\b{field}: +(\d+)".encode(), record)
        return int(found[1]) if found else 0

    allowed = ALLOWED_SPILLS.get((gpu, kernel.name.partition("(NybbleQueue")[0]), 0)
    checks = {
        f"has sub-groups of {number('simd_size')}": number("simd_size") != kernel.lanes,
        f"spills {number('spill_size')} bytes": number("spill_size") > allowed,
        f"keeps {number('private_size')} bytes in memory": number("private_size"),
        "needs too much local memory": number("slm_size") > MOST_LOCAL_MEMORY,
        "uses float64": FLOAT64_CAPABILITY in kernel.path.read_bytes(),
    }
    if kernel.is_on_units:
        checks["has no matrix instruction"] = not re.search(r"\bdpas", code)
        checks["has no block load"] = not re.search(r"load\.slm\.d\d+x\d+t\b", code)
    return [fault for fault, is_found in checks.items() if is_found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", type=Path)
    parser.add_argument("gpus", nargs="*", default=list(GPUS), help=", ".join(GPUS))
    parser.add_argument("--only", default="", help="a pattern for the kernels' names")
    options = parser.parse_args()
    kernels = [Kernel.of(path) for path in options.modules.resolve().glob("*.spv")]
    kernels = [kernel for kernel in kernels if re.search(options.only, kernel.name)]
    if not kernels:
        parser.error(f"{options.modules} holds no such kernels")
    failed = 0
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for gpu in options.gpus:
            own = [kernel for kernel in kernels if kernel.runs_on(gpu)]
            for kernel, faults in zip(own, pool.map(faults_of, own, [gpu] * len(own)), strict=True):
                if faults:
                    failed += 1
                    print(f"{gpu}: {kernel.name[:130]} {', and '.join(faults)}")
            on_units = sum(kernel.is_on_units for kernel in own)
            print(f"{gpu}: compiled {len(own)} kernels, {on_units} for matrix units", flush=True)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
