"""Python imports this as it starts, under `nybble run --accelerate`.

It imports nothing large. Only a program that calls transformers' `generate` loads nybble.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


def _accelerate(mixin: Any) -> None:
    original = mixin.generate

    @functools.wraps(original)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        from nybble.acceleration import generate_with_decoder

        return generate_with_decoder(self, functools.partial(original, self), args, kwargs)

    mixin.generate = generate


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != "transformers.generation.utils":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path)
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            _accelerate(module.GenerationMixin)

        spec.loader.exec_module = exec_module
        return spec


def _run_the_hidden_one() -> None:
    """This module hides one of its name that the installation may have."""
    others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterImport())
_run_the_hidden_one()
