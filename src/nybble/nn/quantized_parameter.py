"""What quantized parameters share: moving, casting, copying and pickling without losing state."""

import copy
import threading
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.types import Device

from nybble.formats.quant_state import moved
from nybble.formats.weight import PackedWeight, WeightFormat
from nybble.internals.pytorch import can_take_data, make_subclass, not_compiled, parse_to
from nybble.moved import forward_to

__getattr__ = forward_to("formats.weight", "check_finite")

Self = TypeVar("Self", bound="QuantizedParameter")

# A second thread that quantized the same weight would free the codes that the first is reading.
_FIRST_CALL = threading.Lock()


class QuantizedParameter(torch.nn.Parameter):
    """A parameter that starts as floats, and is quantized when it is first sent to a device.

    Other libraries rebuild one as `cls(data, requires_grad=..., **old.__dict__)`, so each instance
    attribute of a subclass must be a keyword of its constructor.
    """

    @classmethod
    def from_packed(cls: type[Self], weight: PackedWeight, storage: torch.dtype) -> Self:
        """Wrap a quantized weight. A class that can view its bytes as `storage` does so."""
        raise NotImplementedError

    def state_tensors(self) -> list[Tensor]:
        """Return the tensors that this parameter holds beside its data."""
        raise NotImplementedError

    def _is_quantized(self) -> bool:
        raise NotImplementedError

    def _quantizes_on_move(self) -> bool:
        return not self._is_quantized()

    def _hold_quantized(self, values: Tensor) -> None:
        """Replace this parameter's data and state by those of `values`, or raise and keep them."""
        raise NotImplementedError

    def _attributes_on(self, device: torch.device) -> dict[str, Any]:
        """Return the constructor keywords of a copy on `device`."""
        raise NotImplementedError

    def _adopt(self, other: Any) -> None:
        """Take over the state that goes with the data of `other`."""
        vars(self).update(vars(other))

    def with_data(self: Self, data: Tensor) -> Self:
        """Return a parameter with this one's state and settings around `data`."""
        attributes = self._attributes_on(data.device)
        return type(self)(data, requires_grad=self.requires_grad, **attributes)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # `Module.to` keeps a parameter's identity by assigning the moved one to `.data`.
        if name == "data" and type(value) is type(self) and value is not self:
            self._adopt(value)

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        """Move as a tensor does. Any real device quantizes, in place; codes are never cast."""
        copies = kwargs.pop("copy", False)
        device, dtype, non_blocking, _ = parse_to(*args, **kwargs)
        if dtype not in (None, self.dtype) and self._casts_as_tensor(device):
            return Tensor.to(self, device, dtype, non_blocking)  # type: ignore[return-value]
        data = self.data
        moved = data.to(device, None if self._is_quantized() else dtype, non_blocking, copy=copies)
        if device is None or moved.is_meta or not self._quantizes_on_move():
            return self if moved is data else self.with_data(moved)
        in_place = not copies and can_take_data(self, moved)
        target = self if in_place else self.with_data(moved)
        # Layers quantize at their first call too, and must stay usable for training after it.
        with torch.inference_mode(False):
            target._hold_quantized(moved)
        return target

    def _quantize(self: Self, device: Device) -> Self:
        """bitsandbytes' own step of `to`, which Unsloth calls."""
        return self.to(device)

    def _casts_as_tensor(self, device: torch.device | None) -> bool:
        """Whether a cast is a step of a computation, as opposed to a change of the parameter."""
        is_recorded = self.requires_grad and torch.is_grad_enabled()
        return is_recorded and (device is None or not self._quantizes_on_move())

    @not_compiled
    def quantize_in_place(self) -> None:
        """For a layer's first call. `torch.compile` must break its graph here."""
        with _FIRST_CALL:
            self.to(self.device)

    def cuda(self: Self, device: Device = None, non_blocking: bool = False) -> Self:  # type: ignore[override]
        return self.to(_device_of("cuda", device), non_blocking=non_blocking)

    def xpu(self: Self, device: Device = None, non_blocking: bool = False) -> Self:  # type: ignore[override]
        return self.to(_device_of("xpu", device), non_blocking=non_blocking)

    def cpu(self: Self) -> Self:  # type: ignore[override]
        return self.to("cpu")

    def half(self) -> Tensor:
        return self._cast(torch.float16)

    def bfloat16(self) -> Tensor:
        return self._cast(torch.bfloat16)

    def float(self) -> Tensor:
        return self._cast(torch.float32)

    def double(self) -> Tensor:
        return self._cast(torch.float64)

    def _cast(self, dtype: torch.dtype) -> Tensor:
        # `Module.half` casts whatever is floating point, and so would ruin codes stored as floats.
        if self._is_quantized() and self.is_floating_point():
            return self
        return Tensor.to(self, dtype)

    def _portable_attributes(self) -> dict[str, Any]:
        """Return the constructor keywords that a copy or a pickle keeps."""
        return dict(vars(self))

    def __copy__(self: Self) -> Self:
        return type(self)(self.data, requires_grad=self.requires_grad, **vars(self))

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        attributes = copy.deepcopy(self._portable_attributes(), memo)
        return type(self)(self.data.clone(), requires_grad=self.requires_grad, **attributes)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.data, self.requires_grad, self._portable_attributes())


class PackedParameter(QuantizedParameter):
    """A frozen weight in `format`. Once quantized its data is the codes, and `state` the rest."""

    format: WeightFormat
    state: PackedWeight | None

    def __new__(
        cls,
        data: Tensor,
        requires_grad: bool = False,
        *,
        format: WeightFormat,
        state: PackedWeight | None = None,
        **kwargs: Any,
    ) -> "PackedParameter":
        self = make_subclass(cls, data, requires_grad and state is None)
        vars(self).update(kwargs, format=format, state=state)
        return self

    @classmethod
    def from_packed(cls, weight: PackedWeight, storage: torch.dtype) -> "PackedParameter":
        return cls(weight.codes, format=weight.format, state=weight.with_codes(None))

    def state_tensors(self) -> list[Tensor]:
        return [] if self.state is None else list(self.state.tensors[1:])

    def _is_quantized(self) -> bool:
        return self.state is not None

    def _hold_quantized(self, values: Tensor) -> None:
        weight = self.format.quantize(values, f"the {tuple(values.shape)} weight")
        self.requires_grad, self.grad = False, None
        self.data = self.from_packed(weight, torch.uint8)

    def _attributes_on(self, device: torch.device) -> dict[str, Any]:
        return vars(self) | {"state": self.state and self.state.map(lambda x: moved(x, device))}


def _rebuild(cls: Any, data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Any:
    return cls(data, requires_grad=requires_grad, **attributes)


def _device_of(device_type: str, device: Device) -> torch.device:
    if isinstance(device, int):
        return torch.device(device_type, device)
    return torch.device(device or device_type)
