"""Writing a model folder that appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from nybble.errors import ModelError
from nybble.models.annotations import Model, Tokenizer
from nybble.models.hub.sources import explained

_SHARD_SIZE = "2GB"


@contextlib.contextmanager
def staged_folder(
    out: str | os.PathLike[str], force: bool, inputs: Iterable[str | os.PathLike[str] | None] = ()
) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the block succeeds and is removed otherwise.

    Its parent is scratch space on the same disk. `force` lets it replace a folder, but never one
    that holds the working directory or one of the paths `inputs`.
    """
    writing = f"write {os.fspath(out)}"
    with explained(writing):
        final = Path(out).expanduser().resolve()
        _check_destination(final, force, inputs)
        final.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{final.name}.partial-", dir=final.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        with explained(writing):
            _flush(new)
            _check_destination(final, force, inputs)  # hours may have passed
            if final.exists():
                final.rename(old)
            new.rename(final)
    finally:
        if old.exists() and not final.exists():
            old.rename(final)
        shutil.rmtree(scratch, ignore_errors=True)


def _check_destination(
    final: Path, force: bool, inputs: Iterable[str | os.PathLike[str] | None]
) -> None:
    if not final.exists():
        return
    if not final.is_dir():
        raise ModelError(f"{final} exists and is not a folder")
    for path in (Path.cwd(), *(Path(item) for item in inputs if item and os.path.exists(item))):
        if path.resolve().is_relative_to(final):
            raise ModelError(f"will not replace {final}, as {path} is in use; choose a new folder")
    if os.path.ismount(final):
        raise ModelError(f"{final} is a mount point; choose a folder within it")
    if not force and any(final.iterdir()):
        raise ModelError(f"{final} exists already; --force replaces it")


def _flush(folder: Path) -> None:
    """A full disk may show only now, and a crash must not leave the name without the bytes."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def save_model(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    from transformers import GenerationConfig

    # transformers loads settings that it refuses to save, such as a temperature without sampling.
    settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # which safetensors lets only their owner read
        shutil.copymode(folder / "config.json", file)
