"""Python imports this as it starts, under `nybble run`.

It imports nothing large. Only a program that opens a quantized model loads nybble.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


class _AfterQuantizers(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname != "transformers.quantizers.auto":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path)
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            choose = module.get_hf_quantizer

            def get_hf_quantizer(config: Any, *args: Any, **kwargs: Any) -> Any:
                holders = config, config.get_text_config(decoder=True)
                is_quantized = any(getattr(x, "quantization_config", None) for x in holders)
                if is_quantized or kwargs.get("gguf_file"):
                    importlib.import_module("nybble").register_readers()
                return choose(config, *args, **kwargs)

            module.get_hf_quantizer = get_hf_quantizer

        spec.loader.exec_module = exec_module
        return spec


def _run_the_hidden_one() -> None:
    """This module hides those of its name that come later on the path."""
    own = [Path(folder) for folder in sys.path].index(Path(__file__).parent)
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path[own + 1 :])
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterQuantizers())
_run_the_hidden_one()
