"""What the formats that `Groups` describes share, and the one that holds other tools' weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from nybble.formats.groups import OPTIONAL, Groups
from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict
from nybble.formats.untrusted import brief, stored_dtype, stored_shape, stored_tensor
from nybble.formats.weight import PackedWeight, WeightFormat

_VERSION = 1


class InGroups(WeightFormat):
    """A subclass has `bits`, `is_float`, `zero_point` and `group_size`, where 0 is a whole row.

    Its `tensor_names` are fields of `Groups`. Its first entry holds its settings, as JSON.
    """

    dequantize_kernel = "dequantize_groups"
    entry_prefix: ClassVar[str]  # keeps the entries of two formats apart
    is_trellis: ClassVar[bool] = False

    def check(self, weight: PackedWeight) -> None:
        Groups.of(weight).check()

    def decode(self, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return Groups.of(weight).decode().to(dtype).contiguous().view(weight.shape)

    def product_kernel(self, transpose: bool) -> str:
        return "matmul_groups"

    def in_stored_order(self, weight: PackedWeight) -> PackedWeight:
        """Return the weight whose columns are in the order in which they are stored."""
        return weight

    def gains_for(self, weight: PackedWeight) -> Tensor | None:
        groups = Groups.of(weight)
        return None if groups.columns % groups.group_size else torch.ones_like(groups.scales)

    def rescaled(self, weight: PackedWeight, gains: Tensor) -> PackedWeight:
        codes, scales, *others = weight.tensors
        scales = (scales * gains).to(weight.dtype).float()  # as other tools keep them
        return weight._replace(tensors=(codes, scales, *others))

    def entries(self, weight: PackedWeight) -> dict[str, Tensor]:
        settings = {
            "version": _VERSION,
            **dataclasses.asdict(self),
            "shape": list(weight.shape),
            "dtype": str(weight.dtype).removeprefix("torch."),
        }
        tensors = zip(self._tensor_entries(), weight.tensors[1:], strict=True)
        return {self.name: pack_dict_to_tensor(settings), **dict(tensors)}

    def _tensor_entries(self) -> list[str]:
        return [self.entry_prefix + name for name in self.tensor_names[1:]]

    def read(
        self, codes: Tensor, entries: Mapping[str, Any], shape: Sequence[int] | None, device: Any
    ) -> PackedWeight:
        def entry(name: str, place: Any = device) -> Tensor:
            if name not in entries:
                raise ValueError(f"the checkpoint lacks {name!r}, which {self.name} weights need")
            return stored_tensor(name, entries[name], place)

        settings: Any = unpack_tensor_to_dict(entry(self.name, "cpu"))
        if (version := settings.get("version")) != _VERSION:
            raise ValueError(
                f"this nybble reads {self.name} of version {_VERSION}, not {brief(version)}"
            )
        format = type(self)(*(settings.get(field.name) for field in dataclasses.fields(self)))
        tensors = [entry(name).to(device, copy=True) for name in format._tensor_entries()]
        sizes, dtype = stored_shape(settings.get("shape")), stored_dtype(settings.get("dtype"))
        format.check(weight := PackedWeight(format, sizes, dtype, (codes, *tensors)))
        for name, tensor in zip(format.tensor_names[1:], tensors, strict=True):
            if name == "order":
                check_order(tensor)
            elif tensor.dim() != 2 or len(tensor) != len(codes):
                raise ValueError(f"{name} must have {len(codes)} rows, not {tuple(tensor.shape)}")
            elif name == "divisors" and not tensor.is_meta and (tensor == 0).any():
                raise ValueError("divisors must not be zero")
        return weight


@dataclasses.dataclass(frozen=True)
class Grouped(InGroups):
    """A weight as GPTQ, AWQ, compressed-tensors or llama.cpp made it. nybble only reads these."""

    bits: int = 4
    is_float: bool = False
    group_size: int = 0
    zero_point: int = 0
    optional: int = 0  # a bit for each of the optional tensors that it has

    name = "grouped"
    entry_prefix = "grouped_"
    entry_names = ("grouped", *(f"grouped_{name}" for name in ("scales", *OPTIONAL)))

    def __post_init__(self) -> None:
        numbers = self.bits, self.group_size, self.zero_point, self.optional
        is_valid = type(self.is_float) is bool and all(type(x) is int and x >= 0 for x in numbers)
        if is_valid and self.optional < 1 << len(OPTIONAL) and self.zero_point < 256:
            has = set(self.tensor_names)
            is_shifted = bool(self.zero_point or has & {"zero_points", "offsets"})
            if (
                self.bits in ((4, 8) if self.is_float else (4, 5, 6, 8))
                and not (self.is_float and is_shifted)
                and ("high_bits" in has) == (self.bits in (5, 6))
                and ("outer_offsets" in has) == (has >= {"offsets", "outer_scales"})
                and self.group_size < 2**31
            ):
                return
        raise ValueError(f"there is no grouped format with the settings {brief(self.settings)}")

    @property
    def tensor_names(self) -> tuple[str, ...]:
        held = [name for bit, name in enumerate(OPTIONAL) if self.optional >> bit & 1]
        return "codes", "scales", *held

    def in_stored_order(self, weight: PackedWeight) -> PackedWeight:
        if "order" not in self.tensor_names:
            return weight
        plain = dataclasses.replace(self, optional=self.optional ^ 1 << OPTIONAL.index("order"))
        return weight._replace(format=plain, tensors=weight.tensors[:-1])

    def decode_rows(self, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if (plain := self.in_stored_order(weight)) is weight:
            return super().decode_rows(weight, rows, dtype)
        picked, order = plain.format.decode_rows(plain, rows, dtype), weight.tensors[-1]
        places = order[rows // (weight.shape[0] // len(order))].long()
        return torch.zeros_like(picked).scatter_(-1, places, picked)

    @classmethod
    def from_options(cls, blocksize: int, nested: bool, threshold: float) -> "Grouped":
        return cls()

    def encode(self, matrix: Tensor) -> NoReturn:
        raise ValueError("another tool quantized this weight; nybble cannot round to its format")

    grid = encode


def grouped(
    shape: Sequence[int],
    bits: int,
    group_size: int,
    is_float: bool = False,
    zero_point: int = 0,
    **tensors: Tensor | None,
) -> PackedWeight:
    """Return the checked weight whose `tensors` are those of `Groups`."""
    optional = sum(1 << bit for bit, name in enumerate(OPTIONAL) if tensors.get(name) is not None)
    format = Grouped.of(bits, is_float, group_size, zero_point, optional)
    held = tuple(tensors[name] for name in format.tensor_names)
    weight = PackedWeight(format, torch.Size(shape), torch.float32, held).map(Tensor.contiguous)
    format.check(weight)
    return weight


def check_order(order: Tensor) -> None:
    columns = torch.arange(order.shape[1], device=order.device)
    if not order.is_meta and (order.sort(dim=1).values != columns).any():
        raise ValueError("order must name each column once")


def rounded_up(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return float32 scales that `dtype` holds exactly. Other tools keep them in the model's."""
    near = scales.to(dtype)
    above = torch.nextafter(near, near.new_full((), torch.inf))
    return torch.where(near < scales, above, near).float()
