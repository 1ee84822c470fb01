"""Which weights of a model can be quantized, and why the others cannot."""

import collections
import fnmatch
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from nybble.formats.scales import FLOAT_DTYPES
from nybble.internals.transformers import float32_names, has_experts_interface
from nybble.models.quantize.direct_reads import read_directly
from nybble.models.quantize.recipe import Kind, Recipe
from nybble.nn.parametrize import quantized_attributes
from nybble.nn.quantized_layer import QuantizedLayer

# Classes whose `forward` is the plain product or look-up.
_PLAIN_LAYERS = (
    "torch.nn.modules.linear.Linear",
    "torch.nn.modules.sparse.Embedding",
    "transformers.pytorch_utils.Conv1D",
    "transformers.models.falcon.modeling_falcon.FalconLinear",
)
_READ_DIRECTLY = "its parent reads the weight directly"
_NOT_ASKED_FOR = {
    "head": "the output head, where errors cost the most",
    "experts": "fused experts, which are quantized only on request",
}
_SMALLEST_CONVOLUTION = 1024  # weights; below that, the tables of a 4-bit state eat the saving


class Target(NamedTuple):
    """A weight to quantize: the parameter `attribute` of `module`."""

    name: str
    module: Any
    attribute: str
    kind: Kind
    quant: str

    @property
    def weight(self) -> nn.Parameter:
        return self.module._parameters[self.attribute]

    @property
    def is_transposed(self) -> bool:
        """Whether these are experts that the module holds as [experts, in, out]."""
        is_known = self.kind == "experts" and has_experts_interface(self.module)
        return is_known and self.module.is_transposed

    def oriented(self, values: Tensor) -> Tensor:
        return values.mT if self.is_transposed else values

    def as_held(self, values: Tensor) -> Tensor:
        """Turn values that have a row for each output as the module holds them, or back."""
        return values.T if is_conv1d(self.module) else self.oriented(values)


class Selection(NamedTuple):
    targets: dict[str, Target]  # a layer that stands in several places appears once
    skipped: dict[str, str]

    def groups(self) -> list[list[Target]]:
        """Return the targets that share each parameter."""
        groups = collections.defaultdict(list)
        for target in self.targets.values():
            groups[id(target.weight)].append(target)
        return list(groups.values())


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is stored as [in, out]."""
    transformers = sys.modules.get("transformers")
    return transformers is not None and isinstance(module, transformers.Conv1D)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_scaled_embedding(module: nn.Module) -> bool:
    """Whether this is the embedding of Gemma, BART and their kin: a look-up times a constant."""
    definer = _definer_of_forward(module)
    return definer.startswith("transformers.") and definer.endswith("ScaledWordEmbedding")


def kind_of(module: nn.Module, attribute: str) -> Kind | None:
    """Return what the parameter `attribute` of `module` is. An output head counts as linear."""
    if attribute == "weight":
        if is_linear(module):
            return "linear"
        if isinstance(module, nn.Embedding):
            return "embeddings"
        if isinstance(module, nn.modules.conv._ConvNd):
            return "convolutions"
    is_stack = getattr(module._parameters.get(attribute), "ndim", 0) == 3
    is_experts = "expert" in type(module).__name__.lower() or has_experts_interface(module)
    return "experts" if is_stack and is_experts else None


def float_expert_bytes(model: nn.Module) -> int:
    held = ((x, *item) for x in model.modules() for item in x.named_parameters(recurse=False))
    return sum(weight.nbytes for x, name, weight in held if kind_of(x, name) == "experts")


def name_of(module_name: str, attribute: str) -> str:
    return module_name if attribute == "weight" else f"{module_name}.{attribute}".lstrip(".")


def select_weights(model: nn.Module, skip: Iterable[str] | None, recipe: Recipe) -> Selection:
    return _Selector(model, skip, recipe).select()


class _Selector:
    def __init__(self, model: nn.Module, skip: Iterable[str] | None, recipe: Recipe) -> None:
        self._recipe = recipe
        self._names: dict[nn.Module, list[str]] = collections.defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            self._names[module].append(name)
        self._excluded = self._find_excluded([skip] if isinstance(skip, str) else skip or ())
        self._read, self._maybe_read = read_directly(model)
        self._heads = self._matching("lm_head") + [
            module.get_output_embeddings()  # type: ignore[operator]
            for module in self._names
            if hasattr(module, "get_output_embeddings")
        ]

    def select(self) -> Selection:
        """Decide for all that hold one parameter together, then restore the model's order."""
        holders: dict[object, list[tuple[nn.Module, str]]] = collections.defaultdict(list)
        for module in self._names:
            for attribute in _weight_attributes(module):
                parameter = module._parameters.get(attribute)
                key = (module, attribute) if parameter is None else id(parameter)
                holders[key].append((module, attribute))
        decisions: dict[tuple[nn.Module, str], Target | str] = {}
        for group in holders.values():
            decisions.update(zip(group, self._decide(group), strict=True))

        selection = Selection({}, {})
        for module, (name, *_) in self._names.items():
            for attribute in _weight_attributes(module):
                if isinstance(decision := decisions[module, attribute], Target):
                    selection.targets[decision.name] = decision
                else:
                    selection.skipped[name_of(name, attribute)] = decision
        return selection

    def _decide(self, group: list[tuple[nn.Module, str]]) -> list[Target | str]:
        kinds: list[Any] = [kind_of(*holder) for holder in group]
        is_table = "embeddings" in kinds
        kinds = [
            "head" if kind == "linear" and module in self._heads else kind
            for kind, (module, _) in zip(kinds, group, strict=True)
        ]
        quants: list[Any] = [kind and self._recipe.quant_of(kind) for kind in kinds]
        names = [name_of(self._names[module][0], attribute) for module, attribute in group]
        if set(kinds) == {"embeddings", "head"}:  # asking for either is asking for both
            if len(asked := set(filter(None, quants))) > 1:
                raise ValueError(f"{' and '.join(names)} are tied, so they need the same format")
            quants = [next(iter(asked), None)] * len(group)

        decisions: list[Target | str] = [
            self._obstacle(module, attribute, kind, quant)
            or Target(name, module, attribute, kind, quant)
            for name, (module, attribute), kind, quant in zip(
                names, group, kinds, quants, strict=True
            )
        ]
        # Quantizing one side of a tie would add a copy and save nothing.
        sharing = ("embeddings", "head") if is_table else ("linear", "head")
        forms = [
            (decision.quant, is_conv1d(decision.module))
            if isinstance(decision, Target) and decision.kind in sharing
            else name
            for name, decision in zip(names, decisions, strict=True)
        ]
        for index, form in enumerate(forms):
            unlike = [name for name, other in zip(names, forms, strict=True) if other != form]
            if unlike and isinstance(decisions[index], Target):
                decisions[index] = f"its weight is tied to {unlike[0]}"
        return decisions

    def _obstacle(
        self, module: nn.Module, attribute: str, kind: Kind | None, quant: str | None
    ) -> str | None:
        if isinstance(module, QuantizedLayer) or attribute in quantized_attributes(module):
            return "quantized already"
        if quant is None and kind != "head":
            return _NOT_ASKED_FOR.get(kind or "", f"not a linear layer ({type(module).__name__})")
        is_layer = kind in ("linear", "head", "embeddings")
        reason = (
            (is_layer and _layer_obstacle(module))
            or _parameter_obstacle(module._parameters.get(attribute), kind)
            or self._excluded.get(module)
        )
        if reason or quant is None:
            return reason or _NOT_ASKED_FOR["head"]
        if is_layer and self._is_read_directly(module, kind):
            return _READ_DIRECTLY
        return None

    def _matching(self, pattern: str) -> list[nn.Module]:
        """Return the modules of whose names `pattern` spells whole dotted parts."""
        return [
            module
            for module, names in self._names.items()
            if any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
        ]

    def _find_excluded(self, skip: Iterable[str]) -> dict[Any, str]:
        """Return the modules that could be quantized but should not be."""
        excluded: dict[Any, str] = {}
        for pattern in skip:
            if not (modules := self._matching(pattern)):
                raise ValueError(f"skip entry {pattern!r} matches no module of the model")
            excluded |= dict.fromkeys(modules, "in the skip list")
        excluded |= dict.fromkeys(self._matching("dt_proj"), _READ_DIRECTLY)  # Mamba and its kin
        for module in self._names:
            if isinstance(module, nn.MultiheadAttention):
                excluded[module.out_proj] = _READ_DIRECTLY
            for name in getattr(module, "adapter_layer_names", ()):  # peft's
                if isinstance(adapters := getattr(module, name, None), nn.Module):
                    reason = "an adapter, which is to be trained"
                    excluded |= dict.fromkeys(adapters.modules(), reason)
            for pattern in float32_names(module):
                reason = "the model asks for full precision here"
                excluded |= dict.fromkeys(self._matching(pattern), reason)
        return excluded

    def _is_read_directly(self, layer: nn.Module, kind: Kind | None) -> bool:
        if kind == "linear" or layer in self._read:
            return layer in self._read
        # Many models cast to `lm_head.weight.dtype`, or slice a table of positions, in some branch.
        return any(name.rpartition(".")[2] in self._maybe_read for name in self._names[layer])


def _weight_attributes(module: nn.Module) -> list[str]:
    if isinstance(module, QuantizedLayer) or is_linear(module):
        return ["weight"]
    return quantized_attributes(module) + [
        key
        for key, parameter in module.named_parameters(recurse=False)
        if parameter.is_floating_point()
        and not nn.parameter.is_lazy(parameter)
        and parameter.dim() > 1
    ]


def _definer_of_forward(module: nn.Module) -> str:
    definer = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return f"{definer.__module__}.{definer.__name__}"


def _layer_obstacle(layer: nn.Module) -> str | None:
    is_scaled = is_scaled_embedding(layer)
    if "forward" in vars(layer) or not (is_scaled or _definer_of_forward(layer) in _PLAIN_LAYERS):
        return "it has a forward method of its own"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites its rows"
    held = {*layer._parameters, *layer._buffers, *layer._modules}
    if "weight" in held and held - {"weight", "embed_scale" if is_scaled else "bias"}:
        return "it holds more than a weight and a bias"
    return None


def _parameter_obstacle(weight: Any, kind: Kind | None) -> str | None:
    if type(weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    if kind == "convolutions" and weight.numel() < _SMALLEST_CONVOLUTION:
        return "too small to gain from it"
    return None
