"""A model on the Hugging Face Hub or in a folder, and clear errors for what is wrong with it."""

import contextlib
import copy
import dataclasses
import json
import os
import pickle
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nybble.errors import ModelError, is_our_mistake
from nybble.formats.weight import FORMATS
from nybble.models.annotations import Config, Model, Tokenizer

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_LONGEST_CAUSE = 400  # characters; a cause may quote a whole file


def require_transformers(quiet: bool = False) -> None:
    """`quiet` turns off its advice, and its progress bars unless they go to a terminal."""
    try:
        import accelerate  # noqa: F401 (transformers needs it to load onto a device)
        from transformers import logging
    except ImportError as error:
        raise ModelError(f"loading models needs nybble's `hf` extra: {error}") from error
    if quiet:
        logging.set_verbosity_error()
        if not sys.stderr.isatty():
            logging.disable_progress_bar()


def first_line(error: Exception) -> str:
    line, *details = str(error).strip().splitlines() or [type(error).__name__]
    line = f"{line} {details[0].strip()}" if line.endswith(":") and details else line
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """The hub, safetensors, tokenizers and transformers each have exceptions of their own."""
    try:
        yield
    except (ModelError, torch.OutOfMemoryError, BrokenPipeError):
        raise
    except Exception as error:
        if is_our_mistake(error):
            raise
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which runs only with --trust-remote-code"
        elif isinstance(error, pickle.UnpicklingError):
            cause = "a file of its weights is damaged, or holds objects other than tensors"
        elif type(error) is KeyError and " " not in cause.strip("' "):
            cause = f"{cause} is missing or unknown"
        raise ModelError(f"cannot {action}: {cause}") from error


@dataclasses.dataclass(frozen=True)
class Source:
    """No code that comes with the model is run unless `trust_remote_code` says so."""

    name: str
    trust_remote_code: bool = False

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return explained(f"load model {self.name!r}")

    def config(self) -> Config:
        from transformers import AutoConfig

        if os.path.isdir(self.name):
            if not os.path.isfile(os.path.join(self.name, "config.json")):
                raise ModelError(f"{self.name} is not a model folder: it has no config.json")
        elif is_path(self.name):
            raise ModelError(f"there is no model folder {self.name}")
        with self.reading():
            return AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)

    def unquantized_config(self) -> Config:
        if quantization_of(config := self.config()):
            raise ModelError(f"{self.name} is quantized already; give the unquantized model")
        return config

    def tokenizer(self) -> Tokenizer:
        from transformers import AutoTokenizer

        with self.reading():
            found = AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code
            )
        # For a folder without one, transformers makes up a tokenizer of special tokens only.
        if len(found) <= len(found.all_special_tokens) + 1:
            raise ModelError(f"{self.name} has no tokenizer")
        return found

    def skeleton(self, config: Config) -> Model:
        """Return the model on the meta device, with its weights tied."""
        import transformers

        has_own_class = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        if not has_own_class and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ModelError(f"{self.name} is a {config.model_type}, not a causal language model")
        with self.reading(), torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=self.trust_remote_code
            )

    def model(
        self, skeleton: Model, tensors: dict[str, torch.Tensor] | None = None, **options: Any
    ) -> Model:
        """Load the stored weights, or else `tensors`, into a model like `skeleton`."""
        with self.reading():
            loaded: Any = type(skeleton).from_pretrained(
                self.name if tensors is None else None,
                config=skeleton.config,
                state_dict=tensors,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # to report them better
                **options,
            )
        self._check_loaded(loaded[1])
        return loaded[0].eval()

    def _check_loaded(self, info: dict[str, Any]) -> None:
        entries = tuple(f".{cls.entry_names[0]}" for cls in FORMATS.values())
        if any(key.endswith(entries) for key in info["unexpected_keys"]):
            raise ModelError(f"{self.name} holds quantized weights; give the unquantized model")
        if missing := sorted(info["missing_keys"]):
            raise ModelError(
                f"the checkpoint of {self.name} lacks {len(missing)} weights: {missing[0]}, ..."
            )
        for key, stored, expected in sorted(info["mismatched_keys"]):
            raise ModelError(shape_mismatch(key, stored, expected))

    def file(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if os.path.isdir(self.name):
            return path if (path := Path(self.name, filename)).is_file() else None
        with self.reading(), contextlib.suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(self.name, filename))
        return None

    def weight_files(self) -> list[Path]:
        for filename in _WEIGHT_FILES:
            if found := self.file(filename):
                return [found]
            if index := self.file(f"{filename}.index.json"):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return [self.file(shard) or index.parent / shard for shard in shards]
        raise ModelError(f"cannot load model {self.name!r}: it has no {_WEIGHT_FILES[0]}")


def read_tensors(file: Path) -> dict[str, torch.Tensor]:
    """They are mapped from the file, and read when they are used."""
    from safetensors.torch import load_file

    if file.suffix == ".safetensors":
        return load_file(file)
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))


def is_path(name: str) -> bool:
    """Whether `name` cannot be a name on the Hub."""
    return os.path.exists(name) or os.path.isabs(name) or name.startswith((".", "~"))


def quantization_of(config: Config) -> dict[str, Any] | None:
    holders = config, config.get_text_config(decoder=True)
    found = (getattr(item, "quantization_config", None) for item in holders)
    if not isinstance(settings := next(filter(None, found), None), dict | None):
        raise ModelError(f"cannot load model {config.name_or_path!r}: bad quantization_config")
    return settings


def shape_mismatch(key: str, stored: Any, expected: Any) -> str:
    return (
        f"{key} has shape {tuple(stored)} in the checkpoint, "
        f"but the configuration asks for {tuple(expected)}"
    )
