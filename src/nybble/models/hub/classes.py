"""Which of transformers' classes a stored model is opened with."""

import copy
from typing import Any

from torch import nn

from nybble.internals.transformers import auto_mapping
from nybble.models.annotations import Config, Model

# For a configuration that names no class which transformers has.
_USUAL_TASKS = ("SpeechSeq2Seq", "Seq2SeqLM", "CausalLM", "ImageTextToText")


def stored_class(config: Config, trust_remote_code: bool) -> Any:
    """Return the class that the model was saved from, or an Auto class that finds it."""
    import transformers

    name = (config.architectures or [""])[0]
    own_code = {
        auto: path
        for auto, path in getattr(config, "auto_map", {}).items()
        if auto.startswith("AutoModel") and hasattr(transformers, auto)
    }
    found = getattr(transformers, name, None)
    if getattr(found, "config_class", None) is type(config) and not (
        own_code and trust_remote_code
    ):
        return found
    if own_code:
        exact = (auto for auto, path in own_code.items() if path.endswith(f".{name}"))
        usual = "AutoModelForCausalLM" if "AutoModelForCausalLM" in own_code else min(own_code)
        return getattr(transformers, next(exact, usual))
    tasks = _USUAL_TASKS if config.is_encoder_decoder else _USUAL_TASKS[2:]
    autos = (getattr(transformers, f"AutoModelFor{task}") for task in tasks)
    return next((auto for auto in autos if serves(auto, config)), transformers.AutoModel)


def serves(auto: Any, config: Config) -> bool:
    """Whether the Auto class has a model for `config`."""
    return auto.__name__ in getattr(config, "auto_map", ()) or type(config) in auto_mapping(auto)


def build(model_class: Any, config: Config, trust_remote_code: bool) -> Model:
    config = copy.deepcopy(config)
    if issubclass(model_class, nn.Module):
        return model_class(config)
    return model_class.from_config(config, trust_remote_code=trust_remote_code)


def takes_text(model: nn.Module) -> bool:
    return getattr(model, "main_input_name", "input_ids") == "input_ids"


def is_causal(model: Model) -> bool:
    """Whether it predicts each token of a text from those before it."""
    return model.can_generate() and takes_text(model) and not model.config.is_encoder_decoder


def new_modules(model: Model, stored: Model, has_new_labels: bool) -> list[str]:
    """Return the linear layers of `model` that the weights of `stored` do not fill."""
    filled = stored.base_model if has_new_labels else stored
    parts = {part_of(name, stored) for name, _ in filled.named_modules()}
    layers = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return [name for name in layers if part_of(name, model) not in parts]


def part_of(key: str, model: Model) -> str:
    """Return the part of a model that holds a weight, such as "layers", "pooler" or "score"."""
    return key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]
