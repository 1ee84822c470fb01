"""What a model's files show without loading it: its kind and its size."""

from typing import NamedTuple

from nybble.models.hub.record import read_record
from nybble.models.hub.sources import Source, quantization_of
from nybble.models.hub.stored_config import LOADER_KEY, stored_recipe
from nybble.models.readers.gguf.source import GgufSource


class Stored(NamedTuple):
    model: str
    kind: str
    bytes: int
    bits_per_weight: float


def stored_bytes(source: Source) -> int:
    return sum(file.stat().st_size for file in source.weight_files())


def describe(source: Source) -> Stored:
    """The bits are the files' for each parameter, so scales and embeddings count."""
    weights = sum(x.numel() for x in source.skeleton(source.config()).parameters())
    size = stored_bytes(source)
    return Stored(source.name, _kind(source), size, 8 * size / weights)


def _kind(source: Source) -> str:
    if isinstance(source, GgufSource):
        return "GGUF"
    if not (settings := quantization_of(source.config())):
        return "floats"
    method = read_record(source.name).get("method")
    if LOADER_KEY in settings:
        return "nybble"
    if stored_recipe(settings) is not None:  # by absmax, they are the weights that it would make
        return "bitsandbytes" if method in (None, "absmax") else "nybble"
    return "nybble" if method else str(settings.get("quant_method"))
