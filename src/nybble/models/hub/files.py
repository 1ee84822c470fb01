"""The files of a model folder: which belong there, and what can be wrong with one."""

import fnmatch
import json
import zipfile
from pathlib import Path

LFS_OPENING = "version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself; run `git lfs pull`"

WEIGHTS = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
)
# They prepare images and sound. Loading them needs other libraries, so they are copied.
PROCESSORS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_OTHERS = (
    *("config.json", "generation_config.json", "nybble.json"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "normalizer.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)


def is_weights(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in WEIGHTS)


def belongs_to_a_model(name: str) -> bool:
    return is_weights(name) or name in PROCESSORS or name in _OTHERS


def damage_in(folder: Path) -> str | None:
    """Name a file that explains why loading failed. The libraries' own errors name none."""
    files = [file for file in sorted(folder.iterdir()) if file.is_file()]
    unused = ".bin" if any(file.suffix == ".safetensors" for file in files) else None
    for file in files:
        is_read = (
            belongs_to_a_model(file.name)
            or file.suffix == ".safetensors"
            or file.name.startswith("adapter_")
        )
        if is_read and file.suffix != unused and (fault := _fault_of(file)):
            return f"{file.name} {fault}"
    return None


def _fault_of(file: Path) -> str | None:
    from safetensors import SafetensorError, safe_open

    try:
        with file.open("rb") as stream:
            opening = stream.read(len(LFS_OPENING))
        if opening == LFS_OPENING.encode():
            return LFS_ADVICE
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".bin" and not opening.startswith(b"\x80"):  # the old format, a pickle
            zipfile.ZipFile(file).close()
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except (SafetensorError, ValueError, RecursionError, zipfile.BadZipFile):
        return "is cut short or damaged; download or copy it again"
    return None
