"""Sample inputs for a model, made from text or given as tensors."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble.errors import ModelError
from nybble.models.annotations import Tokenizer
from nybble.models.calibrate import texts
from nybble.models.calibrate.documents import Documents, read_documents
from nybble.models.hub.classes import takes_text
from nybble.models.hub.sources import Source

CALIBRATION_TOKENS = 8192

# A file, documents, the model's input or keyword arguments, or several of those two.
Samples = str | os.PathLike[str] | Tensor | Mapping[str, Any] | Iterable[Any]


class ModelInput(NamedTuple):
    """The arguments of one call. Tensors have the batch as their first dimension."""

    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    reading: str | None = None  # how its text was read

    @property
    def first(self) -> Tensor:
        return next(item for item in (*self.args, *self.kwargs.values()) if _has_rows(item))

    @property
    def rows(self) -> int:
        return len(self.first)

    def map(self, function: Callable[[Tensor], Tensor]) -> "ModelInput":
        kwargs = {key: function(x) if _has_rows(x) else x for key, x in self.kwargs.items()}
        return ModelInput(tuple(map(function, self.args)), kwargs)

    def doubled(self) -> "ModelInput":
        return self.map(lambda x: torch.cat([x, x]) if len(x) == self.rows else x)

    def parts(self) -> Iterator["ModelInput"]:
        """Yield runs of rows of about one window, so that their logits stay small."""
        step = max(1, texts.WINDOW // self.first[0].numel())
        for start in range(0, self.rows, step):
            yield self._with_rows(slice(start, start + step))

    def _with_rows(self, rows: slice) -> "ModelInput":
        return self.map(lambda x: x[rows] if len(x) == self.rows else x)

    def through(self, model: nn.Module) -> Any:
        device = next(item.device for item in model.parameters() if not item.is_meta)
        args, kwargs, _ = self.map(lambda tensor: tensor.to(device))
        config = getattr(model, "config", None)
        if hasattr(config, "get_text_config"):  # transformers'
            if getattr(config.get_text_config(), "use_cache", False):  # type: ignore[union-attr]
                kwargs = {"use_cache": False} | kwargs
            is_text = args and not args[0].is_floating_point()
            if is_text and getattr(config, "is_encoder_decoder", False):
                kwargs["decoder_input_ids"] = args[0]
        return model(*args, **kwargs)


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def own_tokenizer(model: nn.Module) -> Tokenizer | None:
    """Return the tokenizer from where the transformers text model was loaded, or None."""
    name = getattr(model, "name_or_path", None)
    if not name or not hasattr(model, "main_input_name") or not takes_text(model):
        return None
    try:
        tokenizer = Source(name).tokenizer()
        texts.check_vocabulary(torch.tensor(tokenizer.vocab_size - 1), model)
    except ModelError:
        return None
    return tokenizer


def make_batch(
    model: nn.Module,
    samples: Samples,
    tokenizer: Tokenizer | None,
    tokens: int,
    field: str | None = None,
) -> ModelInput:
    """Text and token streams are cut down to about `tokens`; batches are taken as they are."""
    if not isinstance(tokens, int) or tokens < 2:
        raise ValueError(f"calibration_tokens must be an integer of 2 or more, got {tokens!r}")
    if not isinstance(samples, str | os.PathLike | Documents):
        items = iter([samples] if isinstance(samples, Tensor | Mapping) else samples)
        first = list(itertools.islice(items, 1))
        samples = itertools.chain(first, items)
        if first and isinstance(first[0], Tensor):
            return _tensor_batch(model, _joined(list(samples)), tokens)
        if first and isinstance(first[0], Mapping) and any(map(_has_rows, first[0].values())):
            return ModelInput((), _joined_keywords(list(samples)))
    if not takes_text(model):
        raise ValueError(
            f"the model's input is {model.main_input_name}, not text; "
            "in Python, pass tensors of that kind instead"
        )
    documents = read_documents(samples, field, tokens)
    if tokenizer is None and (tokenizer := own_tokenizer(model)) is None:
        raise ValueError("text needs a tokenizer: pass `tokenizer`, or the model's input tensors")
    windows = texts.sample_windows(documents, tokenizer, model, tokens)
    return ModelInput((windows,), {}, documents.description(tokenizer))


def _tensor_batch(model: nn.Module, inputs: Tensor, tokens: int) -> ModelInput:
    if inputs.dim() == 1 and inputs.is_floating_point():
        inputs = inputs[None]
    elif inputs.dim() == 1:
        inputs = texts.spread_windows(inputs.cpu(), texts.window_length(model), tokens)
    if not inputs.is_floating_point():
        texts.check_vocabulary(inputs, model)
    return ModelInput((inputs,), {})


def _joined_keywords(batches: list[Any]) -> dict[str, Any]:
    return {
        key: _joined([batch[key] for batch in batches]) if _has_rows(value) else value
        for key, value in batches[0].items()
        if key != "labels"  # no loss is needed
    }


def _joined(tensors: list[Tensor]) -> Tensor:
    if len(shapes := {tuple(tensor.shape[1:]) for tensor in tensors}) > 1:
        raise ValueError(
            f"sample batches may differ in their first size only, got {sorted(shapes)}"
        )
    if not all(map(_has_rows, tensors)) or not (joined := torch.cat(tensors)).numel():
        raise ValueError("the sample inputs are empty")
    return joined
