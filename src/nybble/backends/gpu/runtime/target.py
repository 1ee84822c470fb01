"""What planners need to know of a GPU."""

import functools
from typing import NamedTuple

import torch

from nybble.backends import nvidia
from nybble.internals.triton import INTERPRETED, multiprocessor_count

# KiB that a block can have. Newer GPUs have at least as much as sm_86.
_SHARED_KIB = {0: 64, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
# Operations of a multiprocessor's tensor cores in a cycle, on 16-bit floats with 32-bit sums.
_OPERATIONS = {80: 2048, 87: 2048, 90: 4096, 100: 8192, 103: 8192}
_USUAL_OPERATIONS, _USUAL_BALANCE = 1024, 128


class Target(NamedTuple):
    capability: int  # 86 for sm_86, and 0 for a GPU that is not NVIDIA's
    multiprocessors: int
    balance: int = _USUAL_BALANCE  # the batch from which a 16-bit product is bound by arithmetic
    is_stand_in: bool = False  # a newer GPU runs the code, by way of PTX

    @property
    def has_ptx(self) -> bool:
        return self.capability > 0

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_fast_dot(self) -> bool:
        """Triton does not use Turing's tensor cores."""
        return self.capability != 75

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get(self.capability, 99) << 10


@functools.cache
def target_of(device: torch.device) -> Target:
    return _query_target(device)


def _query_target(device: torch.device) -> Target:
    if INTERPRETED:
        return Target(0, 4)
    if not nvidia.is_nvidia(device):
        return Target(0, multiprocessor_count(device.index))
    gpu, own = torch.cuda.get_device_properties(device), nvidia.own_capability(device)
    # GeForce cards add up in 32 bits at half the rate.
    operations = _OPERATIONS.get(own, _USUAL_OPERATIONS >> ("GeForce" in gpu.name))
    arithmetic = operations * gpu.multi_processor_count * gpu.clock_rate
    bandwidth = gpu.memory_clock_rate * gpu.memory_bus_width // 4
    balance = arithmetic // bandwidth if bandwidth else _USUAL_BALANCE
    capability = nvidia.capability(device)
    return Target(capability, gpu.multi_processor_count, balance, capability != own)
