"""The one place that knows DTensor. A step works on local shards, and so does the state."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.batch import MEASURED_MAXIMA
from nybble.formats.state.codecs import BLOCKSIZE


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]

    def local_gradient(self, grad: Any) -> Tensor:
        if grad.placements != self.placements:
            grad = grad.redistribute(self.mesh, self.placements)
        return local_part(grad)

    def combine(self, measures: Tensor) -> None:
        """Turn the measures of this rank's shards into those of the whole tensors."""
        self.reduce(measures[:MEASURED_MAXIMA], torch.distributed.ReduceOp.SUM)
        self.reduce(measures[MEASURED_MAXIMA:], torch.distributed.ReduceOp.MAX)

    def reduce(self, figures: Tensor, kind: Any) -> None:
        """Reduce in place, over the ranks that hold other shards."""
        for dimension, placement in enumerate(self.placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(figures, kind, self.mesh.get_group(dimension))

    def wrap(self, local: Tensor, shape: tuple[int, ...], stacked: bool) -> Tensor:
        """Return the DTensor of which `local` is this rank's part. If `stacked`, it holds two."""
        from torch.distributed.tensor import DTensor

        placements = self._placements(stacked)
        whole = torch.empty((2, *shape) if stacked else shape, device="meta")
        wrapped = DTensor.from_local(
            local, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        return wrapped.to(local.device)  # paged state has just been moved to the GPU

    def part_of(self, whole: Tensor, stacked: bool) -> Tensor:
        """Return this rank's part of a tensor that may be sharded already."""
        from torch.distributed.tensor import distribute_tensor

        placements = self._placements(stacked)
        if sharding_of(whole) is None:
            return local_part(distribute_tensor(whole, self.mesh, placements, src_data_rank=None))
        if sharding_of(whole) != (self.mesh, placements):
            raise ValueError(f"it is sharded as {sharding_of(whole)}, but the parameter as {self}")
        return local_part(whole)

    @property
    def is_cut(self) -> bool:
        return not all(placement.is_replicate() for placement in self.placements)

    def runs(self, shape: torch.Size) -> tuple[int, tuple[int, ...]]:
        """Return a number of values that no shard's or block's edge cuts, and the runs' shape.

        So a scale for each run means the same on any number of ranks.
        """
        *lead, width = self.rows(shape)
        run = math.gcd(width, BLOCKSIZE)
        return run, (*lead, width // run)

    def rows(self, shape: torch.Size) -> tuple[int, ...]:
        """Return `shape` with all dimensions after the last sharded one as one."""
        cut = 1 + max(getattr(placement, "dim", -1) for placement in self.placements)
        return *shape[:cut], shape[cut:].numel()

    def _placements(self, stacked: bool) -> tuple[Any, ...]:
        return tuple(_shifted(placement) if stacked else placement for placement in self.placements)


def _shifted(placement: Any) -> Any:
    if not hasattr(placement, "dim"):
        return placement
    strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + 1, **strided)


def sharding_of(tensor: Tensor) -> Sharding | None:
    if type(tensor) is torch.nn.Parameter or not hasattr(tensor, "device_mesh"):
        return None
    return Sharding(tensor.device_mesh, tuple(tensor.placements))  # type: ignore[attr-defined]


def local_part(tensor: Tensor) -> Tensor:
    if sharding_of(tensor) is None:
        return tensor
    with torch.no_grad():
        local = tensor.to_local()  # type: ignore[attr-defined]
    return local.wait() if hasattr(local, "wait") else local  # a collective may be under way


def whole_of(tensor: Tensor) -> Tensor:
    return tensor if sharding_of(tensor) is None else tensor.full_tensor()  # type: ignore[attr-defined]
