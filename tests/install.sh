#!/usr/bin/env bash
# Installs nybble as a user would, in a new environment outside the checkout, and runs it there.
#
#   tests/install.sh wheel|sdist|git [TORCH_VERSION ...]
#
# git installs the last commit. Each version of PyTorch in turn replaces that of constraints.txt,
# under the same installed nybble. PYTHON must have the package `build`.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$(command -v "${PYTHON:-$checkout/.venv/bin/python}")
[[ $python = /* ]] || python=$PWD/$python
kind=${1:?give wheel, sdist or git}
shift

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE NYBBLE_BACKEND

build() { "$python" -m build --outdir dist "$@" "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }; }
case $kind in
    # This builds in the checkout, where `make` has compiled the kernels already.
    wheel) build --sdist --wheel && source=$(echo "$work"/dist/*.whl) ;;
    sdist) build --sdist && source=$(echo "$work"/dist/*.tar.gz) ;;
    # Older versions of pip refuse a URL without a host.
    git) source=git+file://localhost$checkout ;;
    *) echo "give wheel, sdist or git, not $kind" >&2 && exit 2 ;;
esac
if [[ $kind != git ]]; then
    source=file://$source
    tar --list --file dist/*.tar.gz | cut -d/ -f2- >sdist.txt
    if git -C "$checkout" ls-files src csrc CMakeLists.txt pyproject.toml README.md LICENSE |
        grep -vxFf sdist.txt; then
        echo "The sdist lacks these files." >&2 && exit 1
    fi
fi

"$python" -m venv env
install() { env/bin/python -m pip install --quiet --no-compile --disable-pip-version-check "$@"; }
install --constraint "$checkout/constraints.txt" "nybble[hf] @ $source"

installed=$(echo env/lib/*/site-packages/nybble)
git -C "$checkout/src/nybble" ls-files | while read -r file; do
    [[ -e $installed/$file ]] || { echo "$file was not installed" >&2 && exit 1; }
done

check() {
    env/bin/nybble doctor | tee doctor.log
    grep -Eq '^cpu +C\+\+' doctor.log
    env/bin/nybble run python -c 'import bitsandbytes, transformers.utils as utils
assert utils.is_bitsandbytes_available() and bitsandbytes.nn.__name__ == "nybble.nn"'
    env/bin/nybble generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" \
        --device cpu --max-new-tokens 12 2>&1 | tee generate.log
    grep -q Paris generate.log
    grep -q "in nf4 on the cpu backend" generate.log
}
check
for version in "$@"; do
    install "torch==$version"
    check
done
echo "The install from $kind works."
