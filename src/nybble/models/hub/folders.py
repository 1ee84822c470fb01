"""Writing a model folder that appears whole or not at all."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from nybble.errors import ModelError
from nybble.models.annotations import Model, Tokenizer
from nybble.models.hub import files
from nybble.models.hub.deferred import deferred_in
from nybble.models.hub.record import read_record
from nybble.models.hub.shards import SHARD_BYTES, save_by_blocks
from nybble.models.hub.sources import Source, explained


@contextlib.contextmanager
def staged_folder(
    out: str | os.PathLike[str], force: bool, inputs: Iterable[str | os.PathLike[str] | None] = ()
) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the block succeeds and is removed otherwise.

    Its parent is scratch space on the same disk. `force` lets it replace a folder that holds one
    model and nothing else, but never the working directory or a file of the paths `inputs`.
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
        held = (
            list(filter(Path.is_file, path.iterdir()))
            if path.is_dir() and path != Path.cwd()
            else []
        )
        if used := next((x for x in (path, *held) if _leads_through(x, final)), None):
            raise ModelError(f"will not replace {final}, as {used} is in use; choose a new folder")
    if os.path.ismount(final):
        raise ModelError(f"{final} is a mount point; choose a folder within it")
    if not any(final.iterdir()):
        return
    if obstacle := _more_than_a_model(final):
        raise ModelError(f"will not replace {final}, as {obstacle}; choose a new folder")
    if not force:
        raise ModelError(f"{final} exists already; --force replaces it")


def _leads_through(path: Path, folder: Path) -> bool:
    """Whether `path`, or any link on the way to its file, lies in `folder`."""
    if path.resolve().is_relative_to(folder):
        return True
    while not (path := path.parent.resolve() / path.name).is_relative_to(folder):
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    return path.name != ".."


def _more_than_a_model(folder: Path) -> str | None:
    written = read_record(folder).get("files")
    written = written if isinstance(written, list) else []
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        is_known = files.belongs_to_a_model(name) and path.is_file()
        if not is_known and name not in written and name != ".DS_Store":
            return f"it holds {name}, which is no part of a model"
    if not (folder / "config.json").exists() or not any(map(files.is_weights, os.listdir(folder))):
        return "it does not hold a model"
    return None


def _flush(folder: Path) -> None:
    """A full disk may show only now, and a crash must not leave the name without the bytes."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def save_model(
    model: Model,
    tokenizer: Tokenizer | None,
    folder: Path,
    *sources: Source,
    tensors: dict[str, Tensor] | None = None,
) -> None:
    """Files that prepare images or sound are copied from `sources`; the last one's count.

    `tensors` take the place of the model's own.
    """
    from transformers import GenerationConfig

    with contextlib.ExitStack() as stack:
        if settings := getattr(model, "generation_config", None):
            # transformers loads settings that it will not save: a temperature without sampling.
            stack.callback(settings.to_json_file, folder / "generation_config.json")
            stack.callback(setattr, model, "generation_config", settings)
            model.generation_config = GenerationConfig()
        if deferred_in(model):
            save_by_blocks(model, tensors or model.state_dict(), folder)
        else:
            model.save_pretrained(folder, state_dict=tensors, max_shard_size=SHARD_BYTES)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    for source, name in itertools.product(sources, files.PROCESSORS):
        if found := source.file(name):
            shutil.copyfile(found, folder / name)
    for file in folder.glob("*.safetensors"):  # which safetensors lets only their owner read
        shutil.copymode(folder / "config.json", file)
