"""A model on the Hugging Face Hub or in a folder, and clear errors for what is wrong with it."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from nybble.errors import ModelError, is_our_mistake
from nybble.formats.weight import ALL_FORMATS
from nybble.internals.transformers import ignored_on_load
from nybble.models.annotations import Config, Model, Tokenizer
from nybble.models.hub import classes, files
from nybble.models.quantize.report import some_of
from nybble.models.readers import sidecars

LOG = logging.getLogger("nybble")  # its warnings go to stderr, unless the program says otherwise
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_LONGEST_CAUSE = 400  # characters; a cause may quote a whole file


def require_transformers(quiet: bool = False) -> None:
    """`quiet` turns off its advice, and its progress bars unless they go to a terminal."""
    try:
        import accelerate  # noqa: F401 (transformers needs it to load onto a device)
        import transformers
    except ImportError as error:
        raise ModelError(f"loading models needs nybble's `hf` extra: {error}") from error
    if quiet:
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()


def first_line(error: Exception) -> str:
    line, *details = str(error).strip().splitlines() or [type(error).__name__]
    line = f"{line} {details[0].strip()}" if line.endswith(":") and details else line
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."


@contextlib.contextmanager
def explained(action: str, find_cause: Callable[[], str | None] = lambda: None) -> Iterator[None]:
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
        elif found := find_cause():
            cause = found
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
    drop_unused: bool = False  # leave out the stored tensors that the model has no place for
    # Another class than the stored one. Whole parts, such as a head, may then be dropped or new.
    model_class: Any = None
    num_labels: int | None = None
    supplied: tuple[str, ...] | None = None  # the only modules that may be new: an adapter's
    noun: str = "model"
    dtype: Any = None  # for what is not quantized; "auto" is the stored one
    expands: bool = False  # read as floats those types of a GGUF file that cannot stay packed

    def __new__(cls, name: str, *args: Any, **kwargs: Any) -> "Source":
        from nybble.models.readers.gguf.source import GgufSource, find_file  # which imports this

        return super().__new__(GgufSource if find_file(name) else Source)

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.name)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        def damage() -> str | None:
            return files.damage_in(folder) if (folder := self.folder()) else None

        with explained(f"load {self.noun} {self.name!r}", damage):
            yield

    def folder(self) -> Path | None:
        """Return where the files are; for a model on the Hub, those that were downloaded."""
        from huggingface_hub import try_to_load_from_cache

        if self.is_folder:
            return Path(self.name)
        with contextlib.suppress(ValueError):  # it is no name for the Hub
            for name in ("config.json", "adapter_config.json"):
                if isinstance(file := try_to_load_from_cache(self.name, name), str):
                    return Path(file).parent
        return None

    def config(self) -> Config:
        from transformers import AutoConfig

        if is_path(self.name) and not self.is_folder:
            raise ModelError(f"there is no model folder {self.name}")
        if self.is_folder and not self.file("config.json"):
            if self.file("adapter_config.json"):
                raise ModelError(f"{self.name} is an adapter; `nybble merge` makes a model of it")
            raise ModelError(f"{self.name} is not a model folder: it has no config.json")
        with self.reading():
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        if self.num_labels not in (None, config.num_labels):
            config.num_labels = self.num_labels
        # Such a file may also be left over in a folder whose weights are floats again.
        if not quantization_of(config) and (sidecar := self._sidecar()) and self._has_codes():
            with self.reading():
                config.quantization_config = sidecars.settings_in(sidecar)
        return config

    def _sidecar(self) -> Path | None:
        """On the Hub, each file that is looked for costs a request."""
        wanted = (
            x for x, tool in sidecars.FILES.items() if self.is_folder or tool in self.name.lower()
        )
        return next(filter(None, map(self.file, wanted)), None)

    def _has_codes(self) -> bool:
        with self.reading():
            keys = (key for file in self.weight_files() for key in read_tensors(file))
            return any(key.endswith(".qweight") for key in keys)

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

    def tokenizer_for(self, model: Model) -> Tokenizer | None:
        """A model of images or sound need not have one."""
        has_one = any(map(self.file, ("tokenizer_config.json", "tokenizer.json")))
        return self.tokenizer() if has_one or classes.takes_text(model) else None

    def skeleton(self, config: Config) -> Model:
        """Return the model on the meta device, with its weights tied."""
        with self.reading(), torch.device("meta"):
            chosen = self.model_class or classes.stored_class(config, self.trust_remote_code)
            return classes.build(chosen, config, self.trust_remote_code)

    def as_causal(self) -> "Source":
        """Return a source whose model predicts the next token, or raise."""
        from transformers import AutoModelForCausalLM

        if classes.is_causal(stored := self.skeleton(config := self.config())):
            return self
        # A model that was saved without its head may have one that is tied to its embeddings.
        is_decoder = getattr(config, "is_decoder", True) and not config.is_encoder_decoder
        if (
            is_decoder
            and stored.base_model is stored
            and classes.serves(AutoModelForCausalLM, config)
        ):
            return dataclasses.replace(self, model_class=AutoModelForCausalLM, supplied=())
        raise ModelError(f"{self.name} is a {type(stored).__name__}, not a causal language model")

    def model(
        self, skeleton: Model, tensors: dict[str, torch.Tensor] | None = None, **options: Any
    ) -> Model:
        """Load the stored weights, or else `tensors`, into a model like `skeleton`."""
        if tensors is None and self.is_folder:
            self.weight_files()  # names one that is missing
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
        self._check_loaded(*loaded)
        return loaded[0].eval()

    def _check_loaded(self, model: Model, info: dict[str, Any]) -> None:
        mismatched = {key: shapes for key, *shapes in info["mismatched_keys"]}
        absent, unused = {*info["missing_keys"], *mismatched}, sorted(info["unexpected_keys"])
        entries = tuple(f".{cls.entry_names[0]}" for cls in ALL_FORMATS.values())
        if any(key.endswith(entries) for key in unused):
            raise ModelError(f"{self.name} holds quantized weights; give the unquantized model")
        if self.model_class is not None:
            part_of = functools.partial(classes.part_of, model=model)
            loaded = {part_of(key) for key in model.state_dict().keys() - absent}
            unused = [key for key in unused if part_of(key) in loaded]
            if self.supplied is not None:
                absent = {key for key in absent if key.rpartition(".")[0] not in self.supplied}
            elif loaded:
                new = {key for key in absent if part_of(key) not in loaded}
                new |= {
                    key for key, (_, shape) in mismatched.items() if shape[0] == self.num_labels
                }
                absent -= new
                if new:
                    LOG.warning(
                        f"nybble: new weights, which must be trained: {some_of(sorted(new))}"
                    )
        for key in sorted(absent & mismatched.keys()):
            raise ModelError(shape_mismatch(key, *mismatched[key]))
        if absent and any(key.endswith(".qweight") for key in unused):
            raise ModelError(
                f"{self.name} is quantized, but its config.json does not say how; add the settings "
                'to it as "quantization_config", with a "quant_method"'
            )
        if absent:
            names = some_of(sorted(absent))
            raise ModelError(f"the checkpoint of {self.name} lacks {len(absent)} weights: {names}")
        self._refuse_unused(model, unused)

    def check_ignored_parts(self, skeleton: Model) -> None:
        """Before writing a copy: transformers skips some whole parts, such as a vision tower."""
        own = skeleton.state_dict().keys()
        patterns = [
            x for x in ignored_on_load(skeleton) if not any(re.search(x, key) for key in own)
        ]
        if not patterns:
            return
        with self.reading():
            keys = [key for file in self.weight_files() for key in read_tensors(file)]
        ignored = (key for key in keys if re.search("|".join(patterns), key))
        # Others are masks and tables of older versions, or a bias that T5 stored and never used.
        weights = [x for x in ignored if x.endswith("weight") and "EncDecAttention.rel" not in x]
        self._refuse_unused(skeleton, sorted(weights))

    def _refuse_unused(self, model: Model, unused: list[str]) -> None:
        if unused and not self.drop_unused:
            raise ModelError(
                f"{self.name} holds {len(unused)} tensors that its {type(model).__name__} has no "
                f"place for: {some_of(unused)}; correct its config.json, or pass --drop-unused "
                "(drop_unused=True) to leave them out"
            )

    def file(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        if self.is_folder:
            return path if (path := Path(self.name, filename)).is_file() else None
        with self.reading(), contextlib.suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(self.name, filename))
        return None

    def weight_files(self, required: bool = True) -> list[Path]:
        for filename in _WEIGHT_FILES:
            if found := self.file(filename):
                return [found]
            if index := self.file(f"{filename}.index.json"):
                with self.reading():
                    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return [self.file(shard) or self._lacks(shard) for shard in shards]
        if sidecar := self._sidecar():
            with self.reading():
                names = sidecars.weight_names(sidecars.settings_in(sidecar))
            if found := next(filter(None, map(self.file, names)), None):
                return [found]
        return [self._lacks(_WEIGHT_FILES[0])] if required else []

    def _lacks(self, filename: str) -> Path:
        raise ModelError(f"cannot load model {self.name!r}: it has no {filename}")


def read_tensors(file: Path, mapped: bool = True) -> dict[str, torch.Tensor]:
    """If they are `mapped` from the file, they are read only when they are used."""
    from safetensors.torch import load_file

    if file.suffix == ".safetensors":
        return load_file(file, backend="mmap" if mapped else "pread")
    return torch.load(file, "cpu", weights_only=True, mmap=mapped and zipfile.is_zipfile(file))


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
