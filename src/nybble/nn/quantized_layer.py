"""What layers with a quantized `weight` share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nybble.errors import DtypeError
from nybble.formats.untrusted import stored_tensor
from nybble.nn.quantized_parameter import QuantizedParameter


class QuantizedLayer(torch.nn.Module):
    """Lets the weight decide how it is moved, cast and loaded; PyTorch takes codes for numbers."""

    weight: Any

    def _weight_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _claim_weight(self) -> None:
        """Bring what the layer keeps of its weight up to date."""

    def _pop_weight(
        self, state_dict: dict[str, Any], prefix: str, stored: Tensor, assigns: bool
    ) -> QuantizedParameter:
        """Return the parameter for `stored`, taking what goes with it out of `state_dict`."""
        raise NotImplementedError

    def _load_beside_shards(self, state_dict: dict[str, Any], prefix: str, stored: Tensor) -> None:
        """Take the scales of `stored` out of `state_dict`; PyTorch will load the codes."""
        raise NotImplementedError

    def __copy__(self) -> "QuantizedLayer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))  # it shares the weight, which stays this layer's
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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
            if is_sharded(self.weight):
                self._load_beside_shards(state_dict, prefix, stored)
                state_dict[key] = stored
                return True
            weight = self._pop_weight(state_dict, prefix, stored, assigns)
        except (TypeError, ValueError) as error:
            errors.append(f'cannot load "{key}": {error}')
            return False
        self._replace_weight(weight)
        self._claim_weight()
        return True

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
        if type(old) is type(new) and torch._has_compatible_shallow_copy_type(old, new):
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


class QuantizedEmbedding(QuantizedLayer, torch.nn.Embedding):
    """Has no float parameter to tell the dtype of its output, so `dtype` follows each cast."""

    dtype: torch.dtype

    def _weight_shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.dtype = probe(fn, self.dtype, self.weight.device).dtype
        return super()._apply(fn, recurse)


def is_sharded(weight: Tensor) -> bool:
    """FSDP2 replaces a parameter by a DTensor of its bytes. Each rank keeps all the scales."""
    return hasattr(weight, "device_mesh")


def check_shape(stored: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(stored) != tuple(expected):
        raise ValueError(f"the checkpoint has shape {tuple(stored)}, the layer {tuple(expected)}")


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
