#!/usr/bin/env bash
# Installs the SYCL wheel beside each runtime, in a new environment that has no compiler, and runs
# it there on the SYCL CPU device.
#
#   tests/install_sycl.sh WHEEL RUNTIME ...
#
# A runtime is a prefix into which pip has installed intel-sycl-rt and intel-opencl-rt. PyTorch and
# transformers are borrowed from PYTHON: tests/install.sh checks that the wheel brings them.
set -euo pipefail
python=$(command -v "${PYTHON:-.venv/bin/python}")
[[ $python = /* ]] || python=$PWD/$python
wheel=$(realpath "${1:?give a wheel, and the prefixes of runtimes}")
mapfile -t runtimes < <(realpath "${@:2}")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE LD_LIBRARY_PATH OCL_ICD_FILENAMES NYBBLE_SYCL_TARGET
export NYBBLE_BACKEND=sycl

soname() { basename "$1"/lib/libsycl.so.? ; }

for runtime in "${runtimes[@]}"; do
    rm -rf env
    "$python" -m venv --without-pip env
    cp --recursive --symbolic-link "$runtime"/lib env
    "$python" -m pip --python env/bin/python install --quiet --no-compile --no-deps "$wheel"
    "$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' \
        >"$(echo env/lib/python*/site-packages)/borrowed.pth"

    env/bin/nybble doctor | tee doctor.log
    grep -Eq "^sycl +INTEL build on .*; $(soname "$runtime") " doctor.log
    env/bin/nybble generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" \
        --device cpu --max-new-tokens 8 2>&1 | tee generate.log
    grep -q Paris generate.log
    grep -q "in nf4 on the sycl backend" generate.log
done

# PyTorch's xpu build loads its runtime first, and that wins over the environment's.
first=$(soname "${runtimes[0]}")
env/bin/python -c "import ctypes; ctypes.CDLL('${runtimes[0]}/lib/$first')
from nybble.backends.sycl.runtime import load_runtime
assert load_runtime() == '$first'"
echo "The SYCL wheel works on each runtime."
