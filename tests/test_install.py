"""Installations that lack the native kernels. `install.sh` tries whole ones."""

import os
from pathlib import Path

import pytest
import torch

from support.processes import run_python

USE = """
import torch, nybble
for _ in range(3):
    print(nybble.nn.LinearNF4(64, 8)(torch.ones(64)).shape)
"""


@pytest.fixture(scope="module")
def without_compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    result = run_python(
        *("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"),
        *("--target", folder / "site", f"--config-settings=build-dir={folder / 'build'}"),
        Path(__file__).parents[1],
        CXX=str(folder / "no-compiler"),
    )
    assert result.returncode == 0, result.stderr
    return folder / "site"


def run_from(folder, *arguments):
    # -S keeps the editable install's import hook away.
    path = os.pathsep.join([str(folder), str(Path(torch.__file__).parents[1])])
    return run_python(
        "-S", "-W", "always::RuntimeWarning", *arguments, PYTHONPATH=path, TRITON_INTERPRET=None
    )


def test_without_a_compiler_it_runs_and_says_so_once(without_compiler):
    result = run_from(without_compiler, "-c", USE)
    assert result.stdout == "torch.Size([8])\n" * 3
    assert result.stderr.count("slow reference backend") == 1
    assert "C++ compiler" in result.stderr
    assert run_from(without_compiler, "-m", "nybble").returncode == 0


def test_a_broken_library_warns_once_and_fails_the_doctor(without_compiler):
    library = without_compiler / "nybble/lib/libnybble_cpu_portable.so"
    library.parent.mkdir(exist_ok=True)
    library.write_bytes(b"not a library")
    try:
        assert run_from(without_compiler, "-c", USE).stderr.count(f"cannot load {library}") == 1
        doctor = run_from(without_compiler, "-m", "nybble")
    finally:
        library.unlink()
    assert doctor.returncode == 1
    assert "cannot load" in doctor.stderr


def test_the_installed_package_carries_the_metadata_of_its_stand_in(without_compiler):
    script = """
import importlib.metadata, nybble
nybble.compat.install()
found = importlib.metadata.distribution("bitsandbytes")
print(found.version, found.locate_file(""))
"""
    output = run_from(without_compiler, "-c", script).stdout
    assert output == f"0.50.2 {without_compiler / 'nybble/compat/site'}\n"
