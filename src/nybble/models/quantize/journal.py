"""The finished steps of a long run, kept on disk so that it can go on after an interruption."""

import contextlib
import hashlib
import os
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from nybble.formats.weight import PackedWeight, WeightFormat

Result = TypeVar("Result")


class Journal:
    """Without a folder it keeps nothing. It is only a help, so a full disk does not stop a run."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self.reused = folder, 0

    @classmethod
    def for_output(cls, out: Path, *settings: object) -> "Journal":
        """Return the journal of the run with these settings. That of any other one is dropped."""
        from huggingface_hub import cached_assets_path

        try:
            parent = cached_assets_path("nybble", "unfinished") / _digest(out)
            folder = parent / _digest(settings)
            if not folder.exists():
                shutil.rmtree(parent, ignore_errors=True)
        except OSError:
            return cls()
        return cls(folder)

    def read(self, name: str) -> Any:
        """Return None for a step that is not finished, or whose file a crash has damaged."""
        if self._folder is None:
            return None
        try:
            found = torch.load(self._folder / _digest(name), "cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            return None
        self.reused += 1
        return found

    def write(self, name: str, result: object) -> None:
        if self._folder is not None:
            with contextlib.suppress(OSError, RuntimeError):
                self._folder.mkdir(parents=True, exist_ok=True)
                torch.save(result, partial := self._folder / "partial")
                os.replace(partial, self._folder / _digest(name))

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
