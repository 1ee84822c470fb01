"""What every weight format must say about itself, and the registry of formats.

The formats themselves are in `weights/`. They may call the ops, whereas the ops import this module.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from nybble.formats.grid import Grid
from nybble.formats.scales import check_float
from nybble.formats.untrusted import brief

Format = TypeVar("Format", bound="WeightFormat")

FORMATS: dict[str, type["WeightFormat"]] = {}  # those that nybble can quantize to
ALL_FORMATS: dict[str, type["WeightFormat"]] = {}  # with those that it only reads
# Every backend has these two kernels. They call `WeightFormat.decode`.
DECODE, DECODE_AND_MULTIPLY = "dequantize", "matmul_dequantized"


class PackedWeight(NamedTuple):
    """A quantized tensor: its format, the shape and dtype of its floats, and what stores them.

    `tensors` are in the order of the format's `tensor_names`. The first one holds the codes.
    """

    format: "WeightFormat"
    shape: tuple[int, ...]
    dtype: torch.dtype
    tensors: tuple[Any, ...]

    @property
    def codes(self) -> Tensor:
        return self.tensors[0]

    def with_codes(self, codes: Tensor | None) -> "PackedWeight":
        """Layers hold the codes in a parameter, and beside it a weight whose codes are None."""
        return PackedWeight(self.format, self.shape, self.dtype, (codes, *self.tensors[1:]))

    def map(self, function: Callable[[Tensor], Tensor]) -> "PackedWeight":
        tensors = tuple(None if item is None else function(item) for item in self.tensors)
        return self._replace(tensors=tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        """`pickle` cannot load tensors of 8-bit floats, so those go as bytes."""
        dtypes = [getattr(item, "dtype", None) for item in self.tensors]
        as_bytes = self.map(lambda x: x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x)
        return _unpickled, (*as_bytes, dtypes)


def _unpickled(format: Any, shape: Any, dtype: Any, stored: Any, dtypes: Any) -> PackedWeight:
    pairs = zip(stored, dtypes, strict=True)
    tensors = tuple(x if x is None or x.dtype == own else x.view(own) for x, own in pairs)
    return PackedWeight(format, shape, dtype, tensors)


@dataclasses.dataclass(frozen=True)
class WeightFormat(abc.ABC):
    """A way to store a matrix. A subclass is a frozen dataclass, whose fields are numbers."""

    name: ClassVar[str]
    dequantize_kernel: ClassVar[str] = DECODE
    # The names under which a checkpoint may hold what goes with the codes. It has the first one.
    entry_names: ClassVar[tuple[str, ...]]
    # Whether search and gptq gain enough over absmax to be used without being asked for.
    gains_from_search: ClassVar[bool] = True
    # Whether its levels differ on the two sides of zero, so that a negative scale can fit better.
    is_lopsided: ClassVar[bool] = False
    # Whether its codes are those of blocks that were rotated, as by `trellis.rotate`.
    is_rotated: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float) -> "WeightFormat":
        """Return the format for these options of `quantize_model`. It may ignore any of them."""

    @property
    @abc.abstractmethod
    def tensor_names(self) -> tuple[str, ...]: ...

    @abc.abstractmethod
    def check(self, weight: PackedWeight) -> None:
        """Raise unless the tensors' dtypes and sizes fit the shape. Kernels rely on this."""

    @abc.abstractmethod
    def encode(self, matrix: Tensor) -> PackedWeight:
        """Round a float matrix to the nearest codes, with scales that clip no value."""

    @abc.abstractmethod
    def grid(self, matrix: Tensor) -> Grid:
        """Return what the methods search and gptq round `matrix` to."""

    @abc.abstractmethod
    def entries(self, weight: PackedWeight) -> dict[str, Tensor]:
        """Return what a checkpoint holds beside the codes, by name."""

    @abc.abstractmethod
    def read(
        self, codes: Tensor, entries: Mapping[str, Any], shape: Sequence[int] | None, device: Any
    ) -> PackedWeight:
        """Undo `entries`, with checks. `shape`, if known, is what the caller expects.

        The checkpoint's settings win over this format's. `codes` stay where they are, and the
        other tensors are copied to `device`.
        """

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        """Return the values, in plain PyTorch. A format with a `dequantize_kernel` need not."""
        raise NotImplementedError(f"{self.name} has no kernel for this, and no `decode`")

    def product_kernel(self, transpose: bool) -> str:
        """Return the name of the kernel for `x @ W.T`, or without `transpose` for `x @ W`."""
        return DECODE_AND_MULTIPLY

    def exact(self) -> "WeightFormat":
        """Return this format with a product that does not round its input, as derivatives need."""
        return self

    def reshape(self, weight: PackedWeight, shape: Sequence[int]) -> PackedWeight:
        """Let a quantized matrix stand for a tensor of another shape, with the same values."""
        return weight._replace(shape=torch.Size(shape))

    def decode_rows(self, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Return [*rows.shape, columns] of a matrix. By default each tensor has a row for each."""

        def look_up(tensor: Tensor) -> Tensor:
            table = tensor.unsqueeze(-1).flatten(1)
            found = torch.nn.functional.embedding(rows.reshape(-1), table)
            return found.view(rows.numel(), *tensor.shape[1:])

        picked = weight.map(look_up)._replace(shape=(rows.numel(), weight.shape[1]))
        return self.decode(picked, dtype).view(*rows.shape, weight.shape[1])

    def select(self, stack: PackedWeight, index: int) -> PackedWeight | None:
        """Return one matrix of a stack without copying its codes, or None if that cannot be."""
        part = stack.map(lambda tensor: tensor.unflatten(0, (stack.shape[0], -1))[index])
        return self.reshape(part, stack.shape[1:])

    def join(self, parts: Sequence[PackedWeight]) -> PackedWeight | None:
        """Undo `select`: stack matrices whose scales are not nested. None if that cannot be."""
        (rows, columns), dtype = parts[0].shape, parts[0].dtype
        tensors = tuple(map(torch.cat, zip(*(part.tensors for part in parts), strict=True)))
        matrix = PackedWeight(self, (len(parts) * rows, columns), dtype, tensors)
        return self.reshape(matrix, (len(parts), rows, columns))

    def gains_for(self, weight: PackedWeight) -> Tensor | None:
        """Return a one for each run of values that `rescaled` can scale by itself, if it can.

        The runs are of equal length, and follow each other through the flattened matrix.
        """
        return None

    def rescaled(self, weight: PackedWeight, gains: Tensor) -> PackedWeight:
        """Return the same codes, with their scales as near as can be to `gains` times these."""
        raise NotImplementedError(f"{self.name} has no scales to tune")

    def entry_key(self, key: str, name: str, in_layer: bool) -> str:
        """Return the key of an entry of the weight `key`, in a quantized layer or another one."""
        return f"{key}.{name}"

    def stock_settings(self) -> dict[str, Any] | None:
        """Return how transformers' `BitsAndBytesConfig` names this format, if it can."""
        return None

    def stock_warning(self, weight: PackedWeight) -> str | None:
        """Return why bitsandbytes may misread `weight`, though it loads it."""
        return None

    def quantize(self, matrix: Tensor, name: str = "the weight") -> PackedWeight:
        """`encode` a matrix, which must be finite. `name` is for the errors."""
        check_float(name, matrix.dtype)
        weight = self.encode(matrix.detach())
        scales = [item for item in weight.tensors if item.is_floating_point()]
        check_finite(torch.stack([item.mul(0).sum() for item in scales]), name)
        return weight

    def save(self, weight: PackedWeight, key: str, in_layer: bool) -> dict[str, Tensor]:
        entries = self.entries(weight).items()
        return {self.entry_key(key, name, in_layer): tensor for name, tensor in entries}

    def pop_entries(self, state_dict: dict[str, Any], key: str, in_layer: bool) -> dict[str, Any]:
        keys = {name: self.entry_key(key, name, in_layer) for name in self.entry_names}
        return {name: state_dict.pop(found) for name, found in keys.items() if found in state_dict}

    @classmethod
    def of(cls: type[Format], *settings: Any) -> Format:
        """Call the constructor, but only once for the same settings: this is for hot paths."""
        return cls(*settings) if torch.compiler.is_compiling() else _shared(cls, *settings)

    @property
    def settings(self) -> list[float]:
        """The fields' values, which with `name` carry the format through PyTorch's dispatcher."""
        fields: tuple[str, ...] = self.__match_args__
        return [getattr(self, field) for field in fields]

    @functools.cached_property
    def key(self) -> str:
        """What tells formats apart. It is quicker to hash than they are."""
        return repr((self.name, self.settings))


@functools.lru_cache(maxsize=256)
def _shared(cls: Any, *settings: Any) -> Any:
    return cls(*settings)


def register(*formats: type[WeightFormat]) -> None:
    for cls in formats:
        FORMATS[cls.name] = ALL_FORMATS[cls.name] = cls


def format_class(name: object, what: str = "the format") -> type[WeightFormat]:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{what} must be one of {', '.join(FORMATS)}, got {brief(name)}")
    return FORMATS[name]


def restore_format(name: str, settings: Sequence[float]) -> WeightFormat:
    """Undo `WeightFormat.settings`, which the dispatcher has turned into floats."""
    cls = ALL_FORMATS.get(name) or format_class(name)
    fields: Any = dataclasses.fields(cls)
    return cls.of(*(field.type(value) for field, value in zip(fields, settings, strict=True)))


def count_of(shape: Sequence[int] | None) -> int:
    if shape is None:
        raise ValueError("quant_state has no shape; is it the state of an 8-bit tensor?")
    if shape and min(shape) < 0:
        raise ValueError(f"shape must hold sizes of zero or more, got {tuple(shape)}")
    return math.prod(shape)


def check_finite(values: Tensor, name: str) -> None:
    if not values.is_meta and not values.isfinite().all():
        raise ValueError(f"cannot quantize {name}: it holds NaN or infinite values")
