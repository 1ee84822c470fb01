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
    patch.setattr(builds, "find_library", path_of)
    if options.arm_runner:

        @functools.cache
        def load(isa):
            return EmulatedLibrary([*shlex.split(options.arm_runner), path_of(f"nybble_cpu_{isa}")])

        patch.setattr(builds, "_load", load)
        patch.setattr(builds, "ISAS", builds.ARM_ISAS)
        for module in (backends, bindings):
            patch.setattr(module, "Step", lambda name, run: Step(name, noting_storages(run)))
        patch.setattr(torch.Tensor, "data_ptr", noting_addresses(torch.Tensor.data_ptr))
        # Otherwise its cases would be left out.
        assert builds.supported_isas()[-1] == "neon"
