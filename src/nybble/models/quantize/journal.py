"""The finished steps of a long run, kept on disk so that it can go on after an interruption."""

import contextlib
import hashlib
import os
import pickle
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch

from nybble.formats.weight import PackedWeight, WeightFormat
from nybble.version import __version__

Result = TypeVar("Result")


class Journal:
    """Without a folder it keeps nothing. It is only a help, so a full disk does not stop a run."""

    def __init__(self, folder: Path | None = None, part: str = "") -> None:
        self._folder, self._part, self._reused = folder, part, list[str]()

    @classmethod
    def for_output(
        cls, out: str | os.PathLike[str], inputs: Iterable[Path], *settings: object
    ) -> "Journal":
        """Return the journal of the run with these files and settings, and drop any other's."""
        from huggingface_hub import cached_assets_path

        files = [(x, x.stat().st_size, x.stat().st_mtime_ns) for x in inputs]
        try:
            parent = cached_assets_path("nybble", "unfinished") / _digest(Path(out).resolve())
            folder = parent / _digest((__version__, files, settings))
            if not folder.exists():
                shutil.rmtree(parent, ignore_errors=True)
        except OSError:
            return cls()
        return cls(folder)

    def part(self, *settings: object) -> "Journal":
        """For one of several passes in a run, whose steps have the same names."""
        part = Journal(self._folder, _digest((self._part, settings)))
        part._reused = self._reused
        return part

    @property
    def notes(self) -> tuple[str, ...]:
        note = f"went on from an interrupted run, which had finished {len(self._reused)} steps"
        return (note,) if self._reused else ()

    def read(self, name: str) -> Any:
        """Return None for a step that is not finished, or whose file a crash has damaged."""
        if self._folder is None:
            return None
        try:
            found = torch.load(self._folder / _digest((self._part, name)), "cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            return None
        self._reused.append(name)
        return found

    def write(self, name: str, result: object) -> None:
        if self._folder is not None:
            with contextlib.suppress(OSError, RuntimeError):
                self._folder.mkdir(parents=True, exist_ok=True)
                torch.save(result, partial := self._folder / "partial")
                os.replace(partial, self._folder / _digest((self._part, name)))

    def step(self, name: str, make: Callable[[], Result]) -> Result:
        if (result := self.read(name)) is None:
            self.write(name, result := make())
        return result

    def weight(
        self,
        name: str,
        format: WeightFormat,
        device: torch.device,
        make: Callable[[], PackedWeight],
    ) -> PackedWeight:
        fields: Any = self.step(f"weight {name}", lambda: tuple(make()[1:]))
        return PackedWeight(format, *fields).map(lambda tensor: tensor.to(device))

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder.parent, ignore_errors=True)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
