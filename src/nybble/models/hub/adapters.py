"""A peft adapter on the Hub or in a folder, and the base model that it was trained on."""

import dataclasses
import json
import os
import re
import warnings
from typing import Any

from nybble.errors import ModelError
from nybble.models.annotations import AdaptedModel, Model, Tokenizer
from nybble.models.hub import classes
from nybble.models.hub.sources import Source, is_path, read_tensors
from nybble.models.hub.stored_config import BASE_TAG, stored_recipe
from nybble.models.quantize.recipe import QUANTS, Recipe
from nybble.models.quantize.report import some_of

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def is_adapter(source: Source) -> bool:
    """transformers itself applies an adapter that lies beside a whole model."""
    return source.file(_CONFIG) is not None and not source.weight_files(required=False)


class Adapter:
    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self._source = name, Source(name, trust_remote_code, noun="adapter")
        with self._source.reading():
            import peft

            if is_path(name) and not os.path.isfile(os.path.join(name, _CONFIG)):
                raise ModelError(f"{name} is not an adapter folder: it has no {_CONFIG}")
            self.config: Any = peft.PeftConfig.from_pretrained(name, inference_mode=True)
            if not (file := next(filter(None, map(self._source.file, _WEIGHTS)), None)):
                raise ModelError(f"the adapter {name} lacks its weights: it has no {_WEIGHTS[0]}")
            self._shapes = {
                key.removeprefix(_PREFIX): tensor.shape
                for key, tensor in read_tensors(file).items()
            }
        self.folder = file.parent

    def base_name(self) -> str:
        if not (name := self.config.base_model_name_or_path):
            raise ModelError(f"{self.name} does not name its base model; give MODEL")
        if is_path(name) and not os.path.exists(name):
            raise ModelError(
                f"{self.name} names the base model {name}, but there is no such folder"
            )
        return name

    def base_recipe(self) -> tuple[Recipe | None, str]:
        """Return how the base was quantized for training, if the folder says, and what it says."""
        with self._source.reading():
            for name in ("quantization_config.json", "config.json"):
                settings = (
                    json.loads(file.read_bytes()) if (file := self._source.file(name)) else {}
                )
                if recipe := _recipe_of(settings.get("quantization_config", settings)):
                    return recipe, f"as the adapter's {name} says"
            card = (
                file.read_text("utf-8", "replace")
                if (file := self._source.file("README.md"))
                else ""
            )
            # Older versions of peft list bitsandbytes' settings there.
            listed = re.findall(r"^- (_?load_in_\dbit|bnb_4bit_\w+): (\w+)", card, re.MULTILINE)
            recipe = _recipe_of({key: value != "False" and value for key, value in listed})
        tag = match[1] if (match := re.search(rf"{BASE_TAG}(\w+)", card)) else None
        if recipe or tag in QUANTS:
            return recipe or Recipe(str(tag), "absmax"), "as the adapter's README.md says"
        if tag:
            return None, (
                "although the adapter was trained on a model that nybble had quantized with other "
                "settings; save that model, and give it as MODEL"
            )
        return None, "by assumption: the adapter's folder does not say how its base was loaded"

    def base_source(self, source: Source) -> Source:
        """Return `source` with the class that the adapter was trained on, and room for its head."""
        import transformers

        config, stored = source.config(), source.skeleton(source.config())
        recorded = (self.config.auto_mapping or {}).get("base_model_class")
        names = recorded, _CLASS_OF_TASK.get(self.config.task_type or "")
        others = [getattr(transformers, name, None) for name in names if name]
        modules = {re.sub(r"\.(lora_|base_layer).*|\.\w+$", "", key) for key in self._shapes}
        is_its_task = self.config.task_type not in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") and (
            self.config.task_type != "CAUSAL_LM" or stored.can_generate()
        )
        candidates = [None] * is_its_task + [
            other
            for other in others
            if getattr(other, "config_class", None) is type(config)
            or (hasattr(other, "from_config") and classes.serves(other, config))
        ]
        for candidate in candidates:
            skeleton = dataclasses.replace(source, model_class=candidate).skeleton(config)
            if modules <= dict(skeleton.named_modules(remove_duplicate=False)).keys():
                break
        else:
            candidate = next(iter(candidates), None)
        heads = [
            shape[0]
            for key, shape in self._shapes.items()
            if re.fullmatch(r"(classifier|score)(\.out_proj|\.\d+)?\.weight", key)
        ]
        return dataclasses.replace(
            source,
            model_class=candidate or (type(stored) if heads else None),
            num_labels=heads[-1] if heads else None,
            supplied=tuple(self.whole_modules()),
        )

    def whole_modules(self) -> set[str]:
        """Return the modules of which the adapter holds all weights, such as a new head."""
        saved = self.config.modules_to_save or ()
        names = (key.rpartition(".")[0] for key in self._shapes if "lora_" not in key)
        return {name for name in names if any(f"{part}." in f"{name}." for part in saved)}

    def rewrites_base(self) -> bool:
        """Whether loading it changes the base's weights, as PiSSA, OLoRA and LoftQ do."""
        start = getattr(self.config, "init_lora_weights", True)
        return isinstance(start, str) and start.lower() not in ("gaussian", "eva", "orthogonal")

    def tokenizer(self) -> Tokenizer | None:
        """Return the adapter's own, which may have new tokens or a new chat template."""
        return self._source.tokenizer() if self._source.file("tokenizer_config.json") else None

    def applied_to(self, model: Model) -> AdaptedModel:
        """peft only warns of weights that are missing, and ignores those left over."""
        import peft

        if classes.takes_text(model):
            self._resize_embeddings(model)
        wrap = peft.get_peft_model if self.config.is_prompt_learning else peft.PeftModel
        with self._source.reading(), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of settings that it corrects by itself
            adapted: Any = wrap(model, self.config)
            result = adapted.load_adapter(self.name, "default", torch_device=str(model.device))
        if unfit := [*result.missing_keys, *result.unexpected_keys]:
            raise ModelError(f"the adapter {self.name} does not fit the model: {some_of(unfit)}")
        return adapted.eval()

    def _resize_embeddings(self, model: Model) -> None:
        """Tokens may have been added for the tuning."""
        for name, module in model.named_modules():
            for key in f"{name}.weight", f"{name}.base_layer.weight":
                is_table = key in self._shapes and hasattr(module, "num_embeddings")
                if is_table and module is model.get_input_embeddings():
                    if (rows := self._shapes[key][0]) != module.num_embeddings:
                        model.resize_token_embeddings(rows, mean_resizing=False)
                    return


def _recipe_of(settings: Any) -> Recipe | None:
    if not isinstance(settings, dict) or not (recipe := stored_recipe(settings)):
        return None
    is_nested = bool(settings.get("bnb_4bit_use_double_quant"))
    return dataclasses.replace(recipe, method="absmax", compress_statistics=is_nested)
