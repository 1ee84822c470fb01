"""`QuantState`: all that is needed, beside the codes, to decode a quantized tensor."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.types import Device

from nybble.formats.four_bit import QUANT_TYPES, check_quant_type, get_4bit_type
from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.scales import Scales, check_blocksize, check_sized
from nybble.formats.untrusted import brief, stored_dtype, stored_floats, stored_shape

_LONGEST_FLOAT = 24  # characters of a repr
_BLOB_PREFIX = "bitsandbytes__"
# Admits a table that was saved in 16 bits; any other table differs by more.
_TABLE_TOLERANCE = 4e-3


class QuantState:
    """Scales, codebook and original shape of a quantized tensor.

    Attributes:
        absmax: float32 [blocks], or uint8 codes of those scales when nested.
        shape, dtype: those of the tensor before quantization. 8-bit states have no shape.
        code: float32 [16] or [256], the value of each code.
        quant_type: "nf4" or "fp4"; None for 8-bit states.
        offset, state2: when nested, `absmax` decodes under `state2`, and `offset` is added.
    """

    valid_quant_types: ClassVar = QUANT_TYPES
    valid_qs_type_keys: ClassVar = [_BLOB_PREFIX + name for name in QUANT_TYPES]
    valid_qs_keys: ClassVar = [
        "absmax",
        "quant_map",
        "nested_absmax",
        "nested_quant_map",
        "quant_state",
        "quant_type",
        "blocksize",
        "dtype",
        "shape",
        "nested_blocksize",
        "nested_dtype",
        "nested_offset",
    ]

    def __init__(
        self,
        absmax: Tensor,
        shape: Sequence[int] | None = None,
        code: Tensor | None = None,
        blocksize: int | None = None,
        quant_type: str | None = None,
        dtype: torch.dtype | None = None,
        offset: Tensor | float | None = None,
        state2: "QuantState | None" = None,
    ) -> None:
        self.absmax = absmax
        self.shape = None if shape is None else torch.Size(shape)
        self.code = code
        self.blocksize = blocksize
        self.quant_type = quant_type
        self.dtype = dtype
        self.offset = offset
        self.state2 = state2
        self.nested = state2 is not None

    def scales(self) -> Scales:
        """Return the scales as the ops take them. The ops check them."""
        blocksize: Any = self.blocksize
        inner = self.state2
        if inner is None:
            return Scales(self.absmax, blocksize)
        offset = self.offset
        if isinstance(offset, float | int):
            offset = torch.full((), offset, dtype=torch.float32, device=self.absmax.device)
        inner_blocksize: Any = inner.blocksize
        return Scales(self.absmax, blocksize, inner.absmax, inner.code, offset, inner_blocksize)

    def tensors(self) -> list[Tensor]:
        """Return every tensor that this state holds."""
        own = [item for item in (self.absmax, self.code, self.offset) if isinstance(item, Tensor)]
        return own + (self.state2.tensors() if self.state2 is not None else [])

    def to(self, device: Device) -> "QuantState":
        """Move this state to `device` in place, and return it."""
        vars(self).update(vars(self.moved_to(device)))
        return self

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "QuantState":
        """Return a new state with `function` applied to each tensor; this one is unchanged."""
        mapped = copy.copy(self)
        for name in ("absmax", "code", "offset"):
            if isinstance(tensor := getattr(self, name), Tensor):
                setattr(mapped, name, function(tensor))
        if self.state2 is not None:
            mapped.state2 = self.state2.map_tensors(function)
        return mapped

    def moved_to(self, device: Device) -> "QuantState":
        """Return a new state on `device`."""
        return self.map_tensors(lambda tensor: moved(tensor, device))

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """Return the checkpoint entries. With `packed`, the settings go into one JSON blob."""
        code = self.code
        if code is None and self.quant_type is not None:
            code = get_4bit_type(self.quant_type, self.absmax.device)
        tensors = {"absmax": self.absmax, "quant_map": code}
        if self.state2 is not None:
            tensors |= {"nested_absmax": self.state2.absmax, "nested_quant_map": self.state2.code}
        if not packed:
            return self._settings() | tensors
        check_quant_type(self.quant_type)
        return tensors | {f"quant_state.{_BLOB_PREFIX}{self.quant_type}": self._blob()}

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "quant_type": self.quant_type,
            "blocksize": self.blocksize,
            "dtype": str(self.dtype).removeprefix("torch."),
            "shape": None if self.shape is None else tuple(self.shape),
        }
        if self.state2 is not None and self.offset is not None:
            settings["nested_blocksize"] = self.state2.blocksize
            settings["nested_dtype"] = "float32"
            # A meta tensor has no value, and neither has the rest of its state_dict.
            is_meta = isinstance(self.offset, Tensor) and self.offset.is_meta
            settings["nested_offset"] = 0.0 if is_meta else float(self.offset)
        return settings

    def _blob(self) -> Tensor:
        blob = pack_dict_to_tensor(self._settings())
        if self.state2 is None or not (dist.is_available() and dist.is_initialized()):
            return blob
        # A distributed checkpoint loads into tensors of the saved size, so the offset's digits
        # must not show in the length.
        spaces = _LONGEST_FLOAT - len(repr(self._settings()["nested_offset"]))
        return torch.nn.functional.pad(blob, (0, spaces), value=ord(" "))

    # FSDP resolves state_dict keys, such as `weight.quant_state.bitsandbytes__nf4`, by getattr.
    @property
    def bitsandbytes__nf4(self) -> Tensor:
        return self._blob_of("nf4")

    @property
    def bitsandbytes__fp4(self) -> Tensor:
        return self._blob_of("fp4")

    def _blob_of(self, quant_type: str) -> Tensor:
        if quant_type != self.quant_type:
            raise AttributeError(f"this state is {self.quant_type}, not {quant_type}")
        return self._blob()

    @classmethod
    def from_dict(cls, qs_dict: Mapping[str, Any], device: Device) -> "QuantState":
        """Read what `as_dict` wrote, packed or not. Keys may carry any dotted prefix.

        Entries that are damaged, or do not fit each other, raise ValueError.
        """
        entries = _Entries(qs_dict)
        offset = state2 = None
        if any(key.startswith("nested_") for key in entries):
            offset = torch.tensor(entries.offset(), dtype=torch.float32, device=device)
            state2 = cls(
                entries.floats("nested_absmax", device),
                code=entries.floats("nested_quant_map", device),
                blocksize=entries.blocksize("nested_blocksize"),
                dtype=torch.float32,
            )
        state = cls(
            entries.floats("absmax", device),
            entries.shape(),
            entries.floats("quant_map", device),
            entries.blocksize("blocksize"),
            entries.typed("quant_type", str, type(None)),
            stored_dtype(entries.typed("dtype", str)),
            offset,
            state2,
        )
        if state.quant_type is not None:
            _check_table(entries["quant_map"], state.quant_type)
            state.scales().check(state.numel())
        return state

    def numel(self) -> int:
        """Return the number of values that a 4-bit state describes."""
        if self.shape is None:
            raise ValueError("quant_state has no shape; is it the state of an 8-bit tensor?")
        count = 1
        for size in self.shape:
            count *= size
        return count

    def __getitem__(self, index: int) -> Any:
        nesting = None if self.state2 is None else [self.offset, self.state2]
        items = [self.absmax, self.shape, self.dtype, self.blocksize, nesting, self.quant_type]
        return items[index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantState):
            return NotImplemented
        settings = ("shape", "blocksize", "quant_type", "dtype", "state2")
        return all(getattr(self, name) == getattr(other, name) for name in settings) and all(
            _close(getattr(self, name), getattr(other, name))
            for name in ("absmax", "code", "offset")
        )

    def __repr__(self) -> str:
        return (
            f"QuantState(quant_type={self.quant_type!r}, shape={self.shape}, dtype={self.dtype}, "
            f"blocksize={self.blocksize}, nested={self.nested})"
        )


def moved(tensor: Tensor, device: Device) -> Tensor:
    """Return `tensor` on `device`. One that leaves the meta device is uninitialized."""
    return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device=device)


def _close(first: Tensor | float | None, second: Tensor | float | None) -> bool:
    if first is None or second is None:
        return first is second
    left, right = (torch.as_tensor(item).cpu().double() for item in (first, second))
    return left.shape == right.shape and torch.allclose(left, right, atol=1e-6)


def _check_table(table: Tensor, quant_type: str) -> None:
    # Kernels decode by quant_type, so another table would be misread without a sign of it.
    check_quant_type(quant_type)
    table = table.detach().float()
    check_sized("quant_map", table, torch.float32, 16, "one for each 4-bit code")
    expected = get_4bit_type(quant_type, "cpu")
    if not table.is_meta and not (table.cpu().flatten() - expected).abs().max() < _TABLE_TOLERANCE:
        raise ValueError(f"quant_map is not the {quant_type} table: {table.flatten().tolist()}")


class _Entries(dict[str, Any]):
    """Checkpoint entries without their prefixes and with the blob unpacked, read with checks."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        for key, value in stored.items():
            name = key.rpartition(".")[2] if isinstance(key, str) else key
            is_blob = name in QuantState.valid_qs_type_keys
            found = unpack_tensor_to_dict(value) if is_blob else {name: value}
            if unknown := found.keys() - QuantState.valid_qs_keys:
                raise ValueError(
                    f"unknown quantization state entries {brief(unknown)} in {brief(key)}"
                )
            if repeated := found.keys() & self.keys():
                raise ValueError(
                    f"{brief(key)} repeats quantization state entries {sorted(repeated)}"
                )
            self.update(found)

    def typed(self, key: str, *types: type) -> Any:
        if key not in self:
            raise ValueError(f"the quantization state lacks {key!r}; it has {sorted(self)}")
        if not isinstance(self[key], types):
            raise ValueError(f"{key} must be of type {types[0].__name__}, got {brief(self[key])}")
        return self[key]

    def floats(self, key: str, device: Device) -> Tensor:
        return stored_floats(key, self.typed(key, Tensor), device)

    def blocksize(self, key: str) -> int:
        check_blocksize(blocksize := self.typed(key, int), key)
        return blocksize

    def offset(self) -> float:
        offset = self.typed("nested_offset", float, int)
        if abs(offset) > torch.finfo(torch.float32).max and abs(offset) != math.inf:
            raise ValueError(f"nested_offset must fit in float32, got {brief(offset)}")
        return float(offset)

    def shape(self) -> Sequence[int] | None:
        shape = self.typed("shape", list, tuple, type(None))
        return None if shape is None else stored_shape(shape)


torch.serialization.add_safe_globals([QuantState])
