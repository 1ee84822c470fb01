"""All blocks of a transformer in one call: the Python side of `csrc/nybble_decoder.h`."""

import array
import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.backends.cpu.builds import BFLOAT16_ISAS, active_isa, library
from nybble.backends.cpu.groups import has_kernel
from nybble.backends.native.arguments import DTYPES
from nybble.backends.native.declarations import address, enum
from nybble.backends.native.groups import layout_of, tensors_of
from nybble.formats.four_bit import TABLES
from nybble.formats.groups import Groups
from nybble.formats.scales import Scales
from nybble.formats.weight import PackedWeight

Fields = dict[str, Any]  # of a C struct
_RUN = 64  # the 4-bit kernels take so many weights at a time


class NoKernel(Exception):
    """The one call cannot take this tensor or layer."""


class Description:
    """Turns tensors into the fields of C structs, and keeps their memory alive."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def address(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return address(0)
        if not tensor.is_cpu or not tensor.is_contiguous():
            raise NoKernel("a tensor is not contiguous on the CPU")
        self._held.append(tensor.data)  # the parameter itself may get other data
        return address(tensor.data_ptr())

    def floats(self, tensor: Tensor | None, *shape: int) -> Fields:
        if tensor is None:
            return {}
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype in DTYPES
        if not is_plain or tensor.shape != shape:
            raise NoKernel(f"a tensor is not plain floats of shape {shape}")
        return {"values": self.address(tensor), "dtype": DTYPES[tensor.dtype]}

    def matrix(self, weight: Tensor | PackedWeight, outputs: int, inputs: int) -> Fields:
        if tuple(weight.shape) != (outputs, inputs) or not inputs:
            raise NoKernel(f"a weight is not of shape {outputs, inputs}")
        if isinstance(weight, Tensor):
            elements, fields = "floats", {"stored": self.floats(weight, outputs, inputs)}
        else:
            weight.format.check(weight)
            elements, fields = self._packed(weight)
        kind = enum("NybbleElements")[elements]
        return fields | {"elements": kind, "outputs": outputs, "inputs": inputs}

    def _packed(self, weight: PackedWeight) -> tuple[str, Fields]:
        format, codes = weight.format, {"stored": {"values": self.address(weight.codes)}}
        if (kernel := format.product_kernel(transpose=True)) == "int8_linear":
            return "bytes", codes | {"absmax": self.address(weight.tensors[1])}
        if kernel == "matmul_groups":
            return "in_groups", self._groups(Groups.of(weight))
        if kernel != "matmul_4bit":
            raise NoKernel(f"it has no product for {format.name}")
        scales = Scales.of(weight)._asdict()
        if weight.shape[1] % _RUN or scales["blocksize"] % _RUN:
            raise NoKernel(f"it takes 4-bit rows and blocks only in multiples of {_RUN}")
        fields = {key: x if isinstance(x, int) else self.address(x) for key, x in scales.items()}
        return "nibbles", codes | fields | {"table": TABLES[format.name]}

    def _groups(self, groups: Groups) -> Fields:
        if not has_kernel(groups):
            raise NoKernel("it takes only whole groups, in multiples of 32")
        if groups.order is not None and len(groups.order) > 1:
            raise NoKernel("it takes no experts in activation order")
        tensors = {name: self.address(x) for name, x in tensors_of(groups).items()}
        return {"layout": layout_of(groups), "groups": tensors, "order": self.address(groups.order)}


def is_fastest_for_prompts(weight: Tensor | PackedWeight, dtype: torch.dtype) -> bool:
    """Say whether the one call beats a layer's own product, for many tokens in `dtype`."""
    isa = active_isa()
    if isinstance(weight, Tensor):  # PyTorch is slow where it has to emulate 16-bit floats
        return dtype != torch.float32 and not (dtype == torch.bfloat16 and isa in BFLOAT16_ISAS)
    if isa in ("portable", "neon"):
        return False
    if (kernel := weight.format.product_kernel(transpose=True)) == "matmul_groups":
        groups = Groups.of(weight)  # AVX2 decodes these two too slowly to do so for each few tokens
        return isa != "avx2" or not (groups.is_trellis or (groups.is_float and groups.bits == 8))
    return kernel == "matmul_4bit" and not (isa == "amx" and dtype == torch.bfloat16)


class Team:
    """As many threads as PyTorch has now. They do not wait for one that has lost its core."""

    def __init__(self) -> None:
        self._library, self.size = library(), torch.get_num_threads()
        self._handle = self._library.symbols.nybble_open_team(self.size)
        weakref.finalize(self, self._library.symbols.nybble_close_team, self._handle).atexit = False

    def run_blocks(
        self, model: bytes, blocks: bytes, spans: Sequence[tuple[int, int, int]], x: Tensor
    ) -> Tensor:
        """`x` has the embeddings of the spans, each of which is a row, a start and a count."""
        x, table = x.float().contiguous(), array.array("q", itertools.chain(*spans)).tobytes()
        out = x.new_empty(len(spans), x.shape[-1])
        arguments = model, blocks, table, len(spans), x.data_ptr(), out.data_ptr()
        self._library.call_in(self._handle, "run_blocks", *arguments)
        return out

    def run_linear(self, layer: bytes, outputs: int, x: Tensor) -> Tensor:
        x = x.float().contiguous()
        out = x.new_empty(len(x), outputs)
        arguments = layer, x.data_ptr(), len(x), out.data_ptr()
        self._library.call_in(self._handle, "run_linear", *arguments)
        return out


@contextlib.contextmanager
def openmp_threads(count: int) -> Iterator[None]:
    """Like `torch.set_num_threads`, but it leaves the process's other threads as they are."""
    before, limit = torch.get_num_threads(), library().symbols.nybble_limit_openmp
    limit(count)
    try:
        yield
    finally:
        limit(before)
