"""Hooks into the `gguf` package's reader. If they go, only the errors get less clear."""

from typing import Any

import gguf
import numpy as np


class BadTensor(ValueError):
    """The table of contents is whole, but this tensor cannot be read."""


class Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The package reads on past the end, for as long as a damaged length tells it to."""
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if offset + kind.itemsize * int(count) > len(self.data):
            raise ValueError("the file is cut short; download or copy it again")
        return np.frombuffer(self.data, kind, int(count), offset)

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        tensors = []
        for field in fields:
            try:
                super()._build_tensors(start_offs, [field])
            except ValueError as error:
                raise BadTensor(f"{field.name}: {error}") from error
            tensors += self.tensors
        self.tensors = tensors
