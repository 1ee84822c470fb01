"""What layers with a quantized `weight` share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.formats.untrusted import stored_tensor
from nybble.formats.weight import PackedWeight, WeightFormat
from nybble.internals.pytorch import can_take_data
from nybble.moved import forward_to
from nybble.nn.quantized_parameter import PackedParameter, QuantizedParameter

__getattr__ = forward_to("nn.layers", "QuantizedEmbedding")


class QuantizedLayer(torch.nn.Module):
    """Lets the weight decide how it is moved, cast and loaded; PyTorch takes codes for numbers."""

    weight: Any
    # The attributes of the last quantized parameter. FSDP and `torch.export` put a plain tensor in
    # its place, and holding on to the parameter itself would keep its codes in memory.
    _remembered: dict[str, Any]

    def packed_weight(self) -> PackedWeight | None:
        """Return the quantized weight, or None while the layer holds floats."""
        return self._packed(self.weight)

    def _weight_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _packed(self, weight: Any) -> PackedWeight | None:
        state = weight.state if isinstance(weight, PackedParameter) else self._remembered["state"]
        return state and state.with_codes(weight)

    def _format(self) -> WeightFormat:
        """Return the format that the layer would quantize to."""
        return getattr(self.weight, "format", self._remembered["format"])

    def _describe_format(self) -> str:
        return f"format={self._format()}"

    def _parameter_for(self, weight: PackedWeight) -> QuantizedParameter:
        return PackedParameter.from_packed(weight, torch.uint8)

    def _claim_weight(self) -> None:
        """Bring what the layer keeps of its weight up to date."""
        if isinstance(weight := self._parameters.get("weight"), QuantizedParameter):
            self._remembered = vars(weight)

    def register_parameter(self, name: str, param: Any) -> None:
        super().register_parameter(name, param)
        if name == "weight":
            self._claim_weight()

    def _quantize_now(self, weight: Tensor) -> PackedWeight:
        """For the first call of a layer that was never moved."""
        if isinstance(weight, QuantizedParameter):
            weight.quantize_in_place()
        if (packed := self._packed(weight)) is None:
            raise RuntimeError(
                f"the weight of this {type(self).__name__} has no quantization state: it must be "
                "a quantized parameter that holds values, on a real device"
            )
        return packed

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (packed := self._stored()) is None:
            return
        destination.update(packed.format.save(packed, f"{prefix}weight", in_layer=True))
        if is_sharded(self.weight):  # distributed checkpoints follow each key by getattr
            vars(self.weight).update(packed.format.entries(packed))

    def _stored(self) -> PackedWeight | None:
        """Like `packed_weight`, but the codes may be anything."""
        return self.packed_weight()

    def __copy__(self) -> "QuantizedLayer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))  # it shares the weight, which stays this layer's
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_shortcuts", None)  # of format version 1
        super().__setstate__({"_remembered": {}} | state)
        self._claim_weight()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = f"{prefix}weight"
        rest = state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        # PyTorch would run the hooks only after the weight has been taken out.
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():
            hook(*rest)
        self._load_state_dict_pre_hooks = type(hooks)()
        try:
            if key not in state_dict:
                super()._load_from_state_dict(*rest)
            elif self._load_weight(state_dict, prefix, local_metadata, error_msgs):
                with contextlib.nullcontext() if key in state_dict else self._weight_hidden():
                    super()._load_from_state_dict(*rest)
        finally:
            self._load_state_dict_pre_hooks = hooks

    @torch.inference_mode(False)  # the layer must stay usable for training
    def _load_weight(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], errors: list[str]
    ) -> bool:
        key = f"{prefix}weight"
        stored = state_dict.pop(key)
        try:
            assigns = metadata.get("assign_to_params_buffers", False)
            stored = stored_tensor("it", stored, None if assigns else self.weight.device)
            check_stored_bias(self, state_dict, prefix, assigns)
            if is_sharded(self.weight):  # PyTorch will load the codes
                self._load_beside_shards(state_dict, key, stored)
                state_dict[key] = stored
                return True
            weight = self._pop_weight(state_dict, key, stored, assigns)
        except (TypeError, ValueError) as error:
            errors.append(f'cannot load "{key}": {error}')
            return False
        self._replace_weight(weight)
        self._claim_weight()
        return True

    def _pop_weight(
        self, state_dict: dict[str, Any], key: str, stored: Tensor, assigns: bool
    ) -> QuantizedParameter:
        """Return the parameter for `stored`, taking what goes with it out of `state_dict`."""
        weight, format, shape = self.weight, self._format(), self._weight_shape()
        device = stored.device if assigns else weight.device
        entries = format.pop_entries(state_dict, key, in_layer=True)
        if (packed := read_weight(format, stored, entries, shape, device)) is not None:
            return self._parameter_for(packed.with_codes(packed.codes.to(device, copy=not assigns)))
        if self._stored() is not None:
            return self._parameter_for(format.quantize(stored.to(device)))
        if not isinstance(weight, QuantizedParameter):
            raise TypeError("floats can only be loaded into a quantized parameter")
        return weight.with_data(stored if assigns else stored.to(device, weight.dtype, copy=True))

    def _load_beside_shards(self, state_dict: dict[str, Any], key: str, stored: Tensor) -> None:
        weight, format = self.weight, self._format()
        entries = format.pop_entries(state_dict, key, in_layer=True)
        if not entries and self._stored() is None and stored.is_floating_point():
            return  # it is trained in floats
        if not entries or (stored.dtype, stored.shape) != (weight.dtype, weight.shape):
            raise ValueError(
                f"a sharded weight takes only codes of its own {weight.dtype} "
                f"{tuple(weight.shape)}, with their scales; load others before sharding"
            )
        whole = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        packed: Any = read_weight(format, whole, entries, self._weight_shape(), weight.device)
        self.weight = self._parameter_for(packed)  # so that the layer remembers its state
        self.weight = weight

    def reset_parameters(self) -> None:
        """Draw new floats, or raise if the weight is quantized already."""
        if isinstance(self.weight, QuantizedParameter) and self.weight._is_quantized():
            raise RuntimeError(f"the weight of this {type(self).__name__} is quantized already")
        super().reset_parameters()  # type: ignore[misc]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizedParameter):
            return super()._apply(fn, recurse)
        with torch.no_grad():
            moved = fn(weight)
        if weight._is_quantized() and moved.dtype != weight.dtype:
            moved = weight.to(moved.device)
        elif not isinstance(moved, QuantizedParameter):
            moved = weight.with_data(moved)
        if weight.grad is not None and moved.requires_grad:
            # The parameter may be moved in place, and must not hold a gradient that does not fit.
            grad, weight.grad = fn(weight.grad), None
            moved.grad = grad
        self._replace_weight(moved)
        self._claim_weight()
        with self._weight_hidden():
            return super()._apply(fn, recurse)

    def _replace_weight(self, new: QuantizedParameter) -> None:
        """Keep the parameter's identity where that is possible, as others may refer to it."""
        old = self.weight
        if type(old) is type(new) and can_take_data(old, new):
            old.requires_grad = new.requires_grad
            grad, old.grad = new.grad, None
            old.data, old.grad = new, grad
        else:
            self.weight = new

    @contextlib.contextmanager
    def _weight_hidden(self) -> Iterator[None]:
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            yield
        finally:
            self._parameters["weight"] = weight


def is_sharded(weight: Tensor) -> bool:
    """FSDP2 replaces a parameter by a DTensor of its bytes. Each rank keeps all the scales."""
    return hasattr(weight, "device_mesh")


def check_shape(stored: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(stored) != tuple(expected):
        raise ValueError(f"the checkpoint has shape {tuple(stored)}, the layer {tuple(expected)}")


def read_weight(
    format: WeightFormat, stored: Tensor, entries: dict[str, Any], shape: Sequence[int], device: Any
) -> PackedWeight | None:
    """Return the weight of `shape` that a checkpoint holds, or None if `stored` is its floats."""
    if entries:
        packed = format.read(stored, entries, shape, device)
        check_shape(packed.shape, shape)
        return packed
    if not stored.is_floating_point() or stored.shape[1:] == (1,) != tuple(shape[1:]):
        raise ValueError(f"it holds {stored.dtype} codes, but the checkpoint lacks their scales")
    check_shape(stored.shape, shape)
    return None


def check_stored_bias(
    layer: torch.nn.Module, state_dict: dict[str, Any], prefix: str, assigns: bool
) -> None:
    """PyTorch would find a bias unfit only after the weight had been replaced."""
    bias, key = layer._parameters.get("bias"), f"{prefix}bias"
    if bias is None or key not in state_dict:
        return
    stored = stored_tensor("its bias", state_dict[key], None if assigns else bias.device)
    if not stored.is_floating_point():
        raise DtypeError(f"its bias must be floating point, got {stored.dtype}")
    if stored.shape != bias.shape:
        raise ValueError(f"its bias has shape {tuple(stored.shape)}, not {tuple(bias.shape)}")


def probe(fn: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Show the dtype and device that `Module._apply(fn)` would give a float tensor."""
    return fn(torch.empty(0, dtype=dtype, device=device))
