"""Python imports this as it starts, under `nybble run --accelerate`.

It imports nothing large. Only a program that generates with a model, or trains one, loads nybble.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


def _accelerate_generating(module: Any) -> None:
    mixin = module.GenerationMixin
    original = mixin.generate

    @functools.wraps(original)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        from nybble.acceleration import generate_with_decoder

        return generate_with_decoder(self, functools.partial(original, self), args, kwargs)

    mixin.generate = generate


def _accelerate_training(module: Any) -> None:
    import torch

    model = module.PreTrainedModel

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_new = torch.is_grad_enabled() and "_nybble_training" not in vars(self)
        is_learning = self.training or kwargs.get("labels") is not None
        if is_new and is_learning and not torch.compiler.is_compiling():
            from nybble.acceleration import accelerate_training

            accelerate_training(self)
        return super(model, self).__call__(*args, **kwargs)

    model.__call__ = call


_CHANGES = {
    "transformers.generation.utils": _accelerate_generating,
    "transformers.modeling_utils": _accelerate_training,
}


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname not in _CHANGES:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path)
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            _CHANGES[fullname](module)

        spec.loader.exec_module = exec_module
        return spec


def _run_the_hidden_one() -> None:
    """This module hides one of its name that the installation may have."""
    others = sys.path[[Path(folder) for folder in sys.path].index(Path(__file__).parent) + 1 :]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterImport())
_run_the_hidden_one()
