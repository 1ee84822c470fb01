"""What nybble uses of transformers, and of the accelerate hooks that it sets, beyond their docs.

Each is checked at its first use, so importing this module does not import transformers.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable, Collection, Container, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.internals import checked, expect
from nybble.internals.forwards import patch_of
from nybble.internals.imports import after_import

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

CACHE_NAMES = "cache", "past_key_values"  # the second is that of older versions
_MARKS_OF_QUANTIZATION = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "_weight_conversions",  # after loading with bitsandbytes, these are for reading codes
)


@functools.cache
def _has(owner: str, *names: str) -> bool:
    def look_up() -> bool:
        path = f"transformers.{owner}" if owner.islower() else f"transformers:{owner}"
        operator.attrgetter(*names)(pkgutil.resolve_name(path))
        return True

    return checked(f"transformers' {owner}.{names[0]}", look_up, False)


def float32_names(model: nn.Module, strict: bool = False) -> tuple[str, ...]:
    """Return the parts that a model keeps in float32 beside float16; if `strict`, beside any."""
    name = "_keep_in_fp32_modules_strict" if strict else "_keep_in_fp32_modules"
    if not hasattr(model, "base_model_prefix") or _has("PreTrainedModel", name):
        return tuple(getattr(model, name, None) or ())
    # `from_pretrained` has left them wider than the rest.
    sizes = {key.removesuffix(".weight"): x.itemsize for key, x in model.named_parameters()}
    return tuple(key for key, size in sizes.items() if size == 4 and 2 in sizes.values())


def keep_own_names(model: "PreTrainedModel") -> None:
    """`save_pretrained` would split fused weights as they came, which codes do not survive."""
    if _has("core_model_loading", "revert_weight_conversion"):
        vars(model)["_weight_conversions"] = []
    else:
        vars(model)["save_pretrained"] = functools.partial(
            model.save_pretrained, save_original_format=False
        )


def use_stored_names(model: "PreTrainedModel") -> None:
    """Undo `keep_own_names`."""
    for name in ("_weight_conversions", "save_pretrained"):
        vars(model).pop(name, None)


def stored_names(model: "PreTrainedModel", layers: list[str]) -> list[str]:
    """Return what `save_pretrained` calls these layers."""
    if not _has("core_model_loading", "revert_weight_conversion"):
        return layers
    from transformers.core_model_loading import revert_weight_conversion

    weights: Any = {f"{name}.weight": model.get_parameter(f"{name}.weight") for name in layers}
    return [key.removesuffix(".weight") for key in revert_weight_conversion(model, weights)]


def names_of_split_experts(model: "PreTrainedModel", stack: str) -> list[str]:
    """Return the layers that each matrix of the parameter `stack` is saved as, such as w1, w3."""
    if not _has("conversion_mapping", "get_model_conversion_mapping"):
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    for conversion in get_model_conversion_mapping(model):
        steps = {type(step).__name__ for step in getattr(conversion, "operations", ())}
        is_stacking = "MergeModulelist" in steps and steps <= {"MergeModulelist", "Concatenate"}
        if is_stacking and conversion.target_patterns[0].endswith(f"experts.{stack}"):
            return [pattern.split(".")[-2] for pattern in conversion.source_patterns]
    return []


def forget_quantization(model: nn.Module) -> None:
    for name in _MARKS_OF_QUANTIZATION:
        vars(model).pop(name, None)
    for name in ("quantization_config", "_is_quantized"):
        vars(model.config).pop(name, None)


def around_stored_quantization(choose: Callable[..., Any]) -> None:
    """Let `choose` turn a model's stored `quantization_config`, and a user's, into the one to use.

    It gets transformers' own function first.
    """
    from transformers.quantizers import AutoHfQuantizer

    merge = functools.partial(choose, AutoHfQuantizer.merge_quantization_configs)
    AutoHfQuantizer.merge_quantization_configs = staticmethod(merge)  # type: ignore[method-assign]


def before_gguf_header(check: Callable[[str], None]) -> None:
    """Let `check` see a GGUF file before transformers reads a model's configuration from it."""
    if not _has("integrations.gguf", "read_gguf_metadata"):
        return
    module: Any = pkgutil.resolve_name("transformers.integrations.gguf")
    read = module.read_gguf_metadata

    def checked_first(path: str, *args: Any, **kwargs: Any) -> Any:
        check(path)
        return read(path, *args, **kwargs)

    module.read_gguf_metadata = checked_first


def supply_state_dicts(kind: type) -> bool:
    """Let a quantizer of this class replace what is in the files, as the one for GGUF can.

    Returns False if that cannot be.
    """
    from transformers import PreTrainedModel

    if not _has("PreTrainedModel", "_load_pretrained_model"):
        return False
    load = PreTrainedModel._load_pretrained_model

    def supplied(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        quantizer: Any = load_config.hf_quantizer
        # It is called again for an adapter, when the model has lost that mark.
        if isinstance(quantizer, kind) and getattr(model, "is_quantized", False):
            state_dict = quantizer.get_state_dict()  # type: ignore[attr-defined]
        return load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    PreTrainedModel._load_pretrained_model = staticmethod(supplied)  # type: ignore[method-assign]
    return True


def mark_as_loaded(module: nn.Module) -> None:
    """`from_pretrained` would fill the codes with random numbers."""
    for item in (module, *(x for x in module.parameters() if not x.is_meta)):
        vars(item)["_is_hf_initialized"] = True


def tied_names(model: "PreTrainedModel") -> dict[str, str]:
    """Return the model's own table of tied weights: each follower's name, and its source's."""
    return getattr(model, "all_tied_weights_keys", {})


def ignored_on_load(model: "PreTrainedModel") -> tuple[str, ...]:
    """Return patterns of the stored keys that `from_pretrained` leaves out without a word."""
    name = "_keys_to_ignore_on_load_unexpected"
    return tuple(getattr(model, name) or ()) if _has("PreTrainedModel", name) else ()


def auto_mapping(auto: Any) -> Container[type]:
    """Return the configuration classes that an Auto class has a model for."""
    return auto._model_mapping if _has("AutoModel", "_model_mapping") else ()


def has_experts_interface(module: nn.Module) -> bool:
    """Whether these are fused experts whose `forward` is what their config names."""
    return {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def register_experts(name: str, forward: Callable[..., Tensor]) -> None:
    def register(moe: Any) -> None:
        moe.ExpertsInterface.register(name, forward)

    after_import("transformers.integrations.moe", register)


def experts_implementation(config: "PreTrainedConfig") -> str:
    if not (
        _has("PreTrainedConfig", "_experts_implementation")
        and _has("integrations.moe", "_default_apply_gate", "_grouped_mm")
    ):
        raise ModelError("nybble cannot quantize experts with this version of transformers")
    return config._experts_implementation


def use_experts(config: "PreTrainedConfig", name: str) -> None:
    config._experts_implementation = name


def activate_experts(module: Any, rows: Tensor) -> Tensor:
    """Do what lies between an expert's two products."""
    return module._apply_gate(rows) if module.has_gate else module.act_fn(rows)


def has_usual_gate(module: Any) -> bool:
    """Whether `activate_experts` multiplies the SiLU of a row's first half by its second half."""
    is_silu = type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    return is_silu and module.has_gate and module._apply_gate.__name__ == "_default_apply_gate"


def finish_experts(module: Any, rows: Tensor, experts: Tensor) -> Tensor:
    """Do what follows an expert's second product."""
    has_norm = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm(rows, experts) if has_norm else rows


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """PyTorch's grouped product, or a loop on the devices and dtypes that it does not serve."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(rows, matrices, ends)


def knows_static_steps() -> bool:
    """Whether the four functions below work. Without them, transformers' own loop decodes."""
    return (
        _has("PreTrainedModel", "_can_compile_fullgraph", "_no_split_modules")
        and _has("PreTrainedConfig", "_attn_implementation")
        and _has("cache_utils", "DynamicSlidingWindowLayer")
    )


def has_static_shapes(model: "PreTrainedModel") -> bool:
    return model._can_compile_fullgraph


def attention_of(model: "PreTrainedModel") -> str:
    return model.config._attn_implementation


def attention_function(attention: Any, eager: Any) -> Any:
    """Return the function that an attention module calls for its queries, keys and values."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get_interface(attention_of(attention), eager)


_CHECKPOINTER = "_gradient_checkpointing_func"


def checkpointer_of(block: Any) -> Any:
    """Return the function that checkpoints this call of a block, or None if nothing should."""
    if not (block.gradient_checkpointing and block.training and torch.is_grad_enabled()):
        return None
    public = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    found = getattr(block, _CHECKPOINTER, public)
    return found.checkpoint if isinstance(found, _Deferred) else found


class _Deferred(NamedTuple):
    """Leaves the checkpoint of a patched block to its patch."""

    checkpoint: Callable[..., Any]

    def __call__(self, call: Any, *args: Any) -> Any:
        is_patched = not torch.compiler.is_compiling() and patch_of(call.func.__self__) is not None
        return call(*args) if is_patched else self.checkpoint(call, *args)


def defer_checkpoint(block: nn.Module, defers: bool = True) -> None:
    """Older versions checkpoint a block around its `forward`, and newer ones inside it."""
    held = vars(block)
    if type(block).__call__ is not nn.Module.__call__ and (found := held.get(_CHECKPOINTER)):
        bare = found.checkpoint if isinstance(found, _Deferred) else found
        held[_CHECKPOINTER] = _Deferred(bare) if defers else bare


def is_checkpoint_deferred(block: nn.Module) -> bool:
    is_deferred = isinstance(vars(block).get(_CHECKPOINTER), _Deferred)
    return is_deferred and not torch.compiler.is_compiling()


def records_outputs(hook: object) -> bool:
    """Whether `hook` is the one for `output_attentions` and its like, which stays once set."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def block_names(model: "PreTrainedModel") -> Collection[str]:
    return model._no_split_modules or ()


def repeated_blocks(model: "PreTrainedModel") -> list[nn.Module]:
    names = block_names(model)
    return [module for module in model.modules() if type(module).__name__ in names]


def sliding_cache_layer() -> type:
    return pkgutil.resolve_name("transformers.cache_utils:DynamicSlidingWindowLayer")


def weights_on_disk(module: nn.Module) -> Mapping[str, Tensor] | None:
    """Return what maps each of an offloaded module's weights from its safetensors file."""
    hook = getattr(module, "_hf_hook", None)
    parts = getattr(hook, "hooks", [hook])
    return next((part.weights_map for part in parts if getattr(part, "offload", False)), None)


@functools.cache
def knows_weights_on_disk() -> bool:
    """Without that, a model is loaded whole before it is quantized."""

    def try_it() -> bool:
        from accelerate import cpu_offload

        layer = cpu_offload(nn.LayerNorm(1, device="cpu"), "cpu")
        expect((weights_on_disk(layer) or {})["weight"] == 1)
        return True

    return checked("accelerate's offloaded weights", try_it, False)
