"""A GGUF file, in a folder or on the Hub, as the source of a model."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from nybble.errors import ModelError
from nybble.models.annotations import Config, Tokenizer
from nybble.models.hub.sources import Source, explained, is_path
from nybble.models.quantize.report import some_of
from nybble.models.readers.gguf.config import settings_of
from nybble.models.readers.gguf.file import Contents, contents_of, parts_of

METHOD = "gguf"
_USUAL = "q4_k_m"


class GgufSource(Source):
    """`Source(name)` gives one of these for a name that `find_file` knows."""

    @property
    def path(self) -> Path:
        return Path(str(find_file(self.name)))

    def contents(self) -> Contents:
        with self.reading():
            return contents_of(self.path, self.expands)

    def folder(self) -> Path:
        return self.path.parent

    def file(self, filename: str) -> None:
        """The files beside it may be another model's."""

    def weight_files(self, required: bool = True) -> list[Path]:
        return [self.path.with_name(name) for name in parts_of(self.path.name)]

    def config(self) -> Config:
        from transformers import AutoConfig

        with self.reading():
            config = AutoConfig.for_model(**settings_of(self.contents()))
        config.name_or_path = self.name
        config.quantization_config = {"quant_method": METHOD, "expands": self.expands}
        if self.num_labels is not None:
            config.num_labels = self.num_labels
        return config

    def tokenizer(self) -> Tokenizer:
        from transformers import PreTrainedTokenizerFast

        first = self.weight_files()[0]
        with self.reading():
            return PreTrainedTokenizerFast.from_pretrained(first.parent, gguf_file=first.name)


def find_file(name: str) -> Path | None:
    """Return the GGUF file that `name` stands for, or None if it is another kind of model."""
    if os.path.isdir(name):
        with explained(f"load model {name!r}"):
            chosen = _choose(name, os.listdir(name))
        return Path(name, chosen) if chosen else None
    if name.lower().endswith(".gguf"):
        if os.path.exists(name):
            return Path(name)
        if is_path(name) or name.count("/") < 2:
            raise ModelError(f"there is no file {name}")
    # Asking the Hub takes time, and such repositories say what they are.
    return _download(name) if "gguf" in name.lower() and not is_path(name) else None


@functools.cache
def _download(name: str) -> Path | None:
    from huggingface_hub import hf_hub_download, is_offline_mode, list_repo_files, snapshot_download

    *repository, filename = name.split("/", 2) if name.count("/") > 1 else (name, "")
    repo = "/".join(repository)
    with explained(f"load model {name!r}"):
        if not filename and is_offline_mode():
            filename = _choose(name, os.listdir(snapshot_download(repo)))
        elif not filename:
            filename = _choose(name, list_repo_files(repo))
        parts = [Path(hf_hub_download(repo, part)) for part in parts_of(filename) if filename]
    return parts[0] if parts else None


def _choose(name: str, filenames: Iterable[str]) -> str:
    """Return "" if there is no GGUF file, or if there are weights of transformers' own."""
    filenames = sorted(filenames)
    if any(
        x.endswith(".safetensors") or x.startswith(("pytorch_model", "adapter_model"))
        for x in filenames
    ):
        return ""
    models = [x for x in filenames if x.endswith(".gguf") and "mmproj" not in x]
    models = list(dict.fromkeys(parts_of(x)[0] for x in models))
    usual = [x for x in models if _USUAL in x.lower()]
    if len(models) > 1 and len(usual) != 1:
        raise ModelError(f"{name} has {some_of(models)}; name one, as in {name}/{models[0]}")
    return next(iter(usual or models), "")
