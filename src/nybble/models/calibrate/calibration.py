"""Quantizing linear layers and experts as sample inputs reach them.

The model runs once, in float32, through its own `forward`, so this needs to know nothing of its
architecture. Each layer is quantized at its first call, from the input of that call, and only one
float weight is held at a time.

For gptq the batch is doubled. Its first half passes through the float weights and its second half
through the quantized ones. A layer is fitted to give the first half's output from the second
half's input, and so makes up for the errors of the layers before it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nybble import ops
from nybble.formats.weight import PackedWeight
from nybble.internals.pytorch import version_of
from nybble.internals.transformers import has_experts_interface
from nybble.models.calibrate.batches import ModelInput
from nybble.models.calibrate.experts import ExpertCalibration
from nybble.models.calibrate.gptq import InputStatistics, importance_of
from nybble.models.calibrate.substitution import in_float32, replaced, through_its_layers, widened
from nybble.models.experts.mixing import projection_names
from nybble.models.quantize import methods
from nybble.models.quantize.plan import Plan
from nybble.models.quantize.selection import Target, kind_of
from nybble.models.quantize.weights import Weights

# The halves of a layer's input are taken for the same tokens if they differ by less than this.
_LARGEST_DRIFT = 0.7
_DRIFT_SAMPLE = 250  # tokens


class _Finished(BaseException):
    """Ends the pass before the logits, which would be its largest tensor."""


def calibrated_member(group: list[Target]) -> Target | None:
    """Return which of the targets that share a parameter is fitted to its inputs, if any is."""
    target, *others = [target for target in group if target.kind != "embeddings"] or group
    is_known = target.kind == "experts" and has_experts_interface(target.module)
    return target if not others and (is_known or target.kind in ("linear", "head")) else None


class Calibration:
    """`run` returns the quantized weights of the layers that the batch reached, by name."""

    def __init__(
        self,
        model: nn.Module,
        layers: list[Target],
        plan: Plan,
        weights: Weights,
        on_quantized: Callable[[Target], object],
        outputs: dict[str, Tensor],
    ) -> None:
        self._outputs = outputs  # the Hessians of some layers' outputs
        self._model, self._layers, self._plan, self._recipe = model, layers, plan, plan.recipe
        self._weights, self._on_quantized = weights, on_quantized
        self._quantized: dict[str, PackedWeight] = {}
        self._last: tuple[weakref.ref[Tensor], object, InputStatistics] | None = None
        self.rare_experts = 0

    @torch.no_grad()
    def run(self, batch: ModelInput) -> dict[str, PackedWeight]:
        self._rows = batch.rows
        if self._recipe.feeds_back:
            batch = batch.doubled()
        with contextlib.ExitStack() as stack:
            self._prepare(stack)
            with contextlib.suppress(_Finished):
                batch.map(widened).through(self._model)
        self._last = None
        return {x.name: self._packed(x) for x in self._layers if x.name in self._quantized}

    def _packed(self, target: Target) -> PackedWeight:
        device = self._weights.device_of(target)
        return self._quantized[target.name].map(lambda tensor: tensor.to(device))

    def _keep(self, name: str, weight: PackedWeight) -> None:
        """On a GPU, small results between the large activations would break up its free memory."""
        self._quantized[name] = weight.map(Tensor.cpu)

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        """Make the changes that the pass needs, each with its undoing on `stack`."""
        stack.enter_context(through_its_layers(self._model))
        self._head = getattr(self._model, "get_output_embeddings", lambda: None)()
        layers = {target.module: target for target in self._layers if target.kind != "experts"}
        stacks = {(target.module, target.attribute): target for target in self._layers}
        for module in self._model.modules():
            forward: Any = None
            if module in layers:
                forward = functools.partial(self._linear, layers[module])
            elif module is self._head:
                forward = _finish
            elif isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(_widen_output))
            elif any(kind_of(module, name) == "experts" for name in module._parameters):
                forward = functools.partial(self._in_float32, module, module.forward)
                names = projection_names(module) if has_experts_interface(module) else ()
                if len(own := [stacks[module, x] for x in names if (module, x) in stacks]) == 2:
                    forward = functools.partial(self._experts, own, forward)
            else:
                stack.enter_context(in_float32(module, self._weights))
            if forward is not None:
                stack.enter_context(replaced(vars(module), "forward", forward))

    def _in_float32(self, module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        with in_float32(module, self._weights):
            return forward(*args, **kwargs)

    def _experts(
        self,
        targets: list[Target],
        in_floats: Callable[..., Tensor],
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        routed = hidden_states, top_k_index, top_k_weights
        if not len(hidden_states) or any(target.name in self._quantized for target in targets):
            return in_floats(*routed)
        is_paired = self._recipe.feeds_back and self._is_paired(hidden_states, hidden_states)
        block = ExpertCalibration(targets, self._plan, self._weights)
        out = block.run(*routed, halves=1 + is_paired)
        for name, weight in block.results().items():
            self._keep(name, weight)
        self.rare_experts += block.rare
        for target in targets:
            self._on_quantized(target)
        if len(self._quantized) == len(self._layers):
            raise _Finished
        return out

    def _linear(self, target: Target, x: Tensor) -> Tensor:
        if x.is_cuda:  # or the next small tensor would hold on to the whole of a freed large one
            torch.cuda.empty_cache()
        values = self._weights.values_of(target)
        weight, inputs = values.float(), x.float().reshape(-1, x.shape[-1])
        is_paired = self._recipe.feeds_back and len(weight) > 0 and self._is_paired(x, inputs)
        exact, drifted = inputs.chunk(2) if is_paired else (inputs, inputs)
        out = None
        if target.module is not self._head:
            out = inputs.new_empty(len(inputs), len(weight))
            torch.mm(exact, weight.T, out=out[: len(exact)])

        if target.name not in self._quantized and len(inputs) and values.numel():
            if not torch.stack(inputs.aminmax()).square().isfinite().all():
                raise ValueError(f"calibration gives {target.name} a NaN or infinite input")

            def quantized() -> PackedWeight:
                if not self._recipe.feeds_back:
                    return methods.by_search(values, target, self._recipe, importance_of(inputs))
                # What makes up for earlier layers would spoil the embedding that a head is tied to.
                refits = is_paired and not self._is_tied_head(target)
                statistics, wanted = self._statistics(x, drifted, refits, target), weight
                if refits:
                    wanted = statistics.refit(weight, _correlation(weight, exact, drifted, out))
                outputs = self._outputs.pop(target.name, None)
                return methods.by_gptq(values, target, self._recipe, statistics, wanted, outputs)

            name, format = target.name, self._recipe.format(target.quant)
            self._keep(name, self._plan.journal.weight(name, format, values.device, quantized))
            self._on_quantized(target)
        if out is None or len(self._quantized) == len(self._layers):
            raise _Finished

        if is_paired:
            out[len(exact) :] = ops.linear(drifted, self._packed(target), None, True)
        if target.module.bias is not None:
            out += target.module.bias
        return out.view(*x.shape[:-1], len(weight))

    def _is_tied_head(self, target: Target) -> bool:
        tables = (x for x in self._model.modules() if isinstance(x, nn.Embedding))
        return target.kind == "head" and any(x.weight is target.weight for x in tables)

    def _is_paired(self, x: Tensor, inputs: Tensor) -> bool:
        """Not so in an expert, which gets only some tokens, or where the batch is not first."""
        if x.dim() < 2 or len(x) % (2 * self._rows) or not x.numel():
            return False
        exact, drifted = inputs.chunk(2)
        sample = slice(None, None, 1 + len(exact) // _DRIFT_SAMPLE)
        drift = (exact[sample] - drifted[sample]).norm(dim=1) / exact[sample].norm(dim=1)
        return bool(drift.nan_to_num().median() < _LARGEST_DRIFT)

    def _statistics(
        self, x: Tensor, inputs: Tensor, refits: bool, target: Target
    ) -> InputStatistics:
        """Query, key and value, for example, are called in turn with the same tensor."""
        is_rotated = self._recipe.format(target.quant).is_rotated
        kind = version_of(x), refits, is_rotated
        if self._last is None or self._last[0]() is not x or self._last[1] != kind:
            self._last = None  # freed before the next is made
            self._last = weakref.ref(x), kind, InputStatistics(inputs, refits, is_rotated)
        return self._last[2]


def _correlation(weight: Tensor, exact: Tensor, drifted: Tensor, out: Tensor | None) -> Tensor:
    """Return Y'X for the exact outputs Y and the drifted inputs X, in the cheaper order."""
    if out is not None and weight.shape[0] <= weight.shape[1]:
        return out[: len(exact)].T @ drifted
    return weight @ (exact.T @ drifted)


def _widen_output(module: nn.Module, args: Any, out: Any) -> Any:
    return widened(out) if isinstance(out, Tensor) else out


def _finish(*args: Any, **kwargs: Any) -> None:
    raise _Finished
