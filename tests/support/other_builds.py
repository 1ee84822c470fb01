"""A pytest plugin that runs the cases of the CPU builds on libraries other than those installed."""

import functools
import shlex
from pathlib import Path

import pytest
import torch

from nybble import backends
from nybble.backends.cpu import builds
from nybble.backends.native import bindings
from nybble.backends.native.library import file_name
from nybble.backends.plan import Step

from support.emulated import EmulatedLibrary, noting_addresses, noting_storages


def pytest_addoption(parser):
    parser.addoption("--cpu-libraries", type=Path, required=True, help="the folder that has them")
    parser.addoption("--arm-runner", help="the command that runs runner.cpp, if they are for Arm")


# Before conftest.py lists the builds.
def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace

    def path_of(name):
        return (options.cpu_libraries / file_name(name)).resolve(strict=True)

    patch = pytest.MonkeyPatch()
    built = {path.stem.rpartition("_")[2] for path in options.cpu_libraries.glob("*nybble_cpu_*")}
    # The portable build says what the CPU can run. If there is none, the installed one does.
    with patch.context() as asking:
        if "portable" in built:
            asking.setattr(builds, "find_library", path_of)
        runnable = builds.ARM_ISAS if options.arm_runner else builds.supported_isas()
    builds._load.cache_clear()
    isas = tuple(isa for isa in runnable if isa in built)
    patch.setattr(builds, "find_library", path_of)
    patch.setattr(builds, "supported_isas", lambda: isas)
    if options.arm_runner:

        @functools.cache
        def load(isa):
            return EmulatedLibrary([*shlex.split(options.arm_runner), path_of(f"nybble_cpu_{isa}")])

        patch.setattr(builds, "_load", load)
        patch.setattr(builds, "ISAS", builds.ARM_ISAS)
        for module in (backends, bindings):
            patch.setattr(module, "Step", lambda name, run: Step(name, noting_storages(run)))
        patch.setattr(torch.Tensor, "data_ptr", noting_addresses(torch.Tensor.data_ptr))
        assert load("neon").symbols.nybble_best_isa() == b"neon"
