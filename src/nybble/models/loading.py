"""Loading a causal language model from the Hugging Face Hub or a folder."""

import os
import sys
from typing import Any, NamedTuple

import torch

from nybble.errors import ModelError
from nybble.models.report import QuantizationReport


class LoadedModel(NamedTuple):
    model: Any
    tokenizer: Any
    report: QuantizationReport | None  # None if nothing was quantized


def parse_device(name: str | None) -> torch.device:
    """Return the device called `name`; by default the accelerator, if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ModelError(f"unknown device {name!r}; try cpu, cuda or cuda:1") from error
    is_present = device.type == "cpu" or (
        accelerator is not None
        and device.type == accelerator.type
        and (device.index or 0) < torch.accelerator.device_count()
    )
    if not is_present:
        raise ModelError(f"device {name!r} is not available on this machine")
    return device


def load_model(
    name: str, quant: str | None = "nf4", device: str | None = None, quiet: bool = False
) -> LoadedModel:
    """Load a model and its tokenizer, quantizing each weight as it is read.

    What stays unquantized is float32 on the CPU and 16 bits elsewhere. No code that comes with
    the model is run. `quiet` turns off transformers' advice, and its progress bars unless they
    go to a terminal.
    """
    place = parse_device(device)
    try:
        import accelerate  # noqa: F401 (transformers needs it to load onto a device)
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

        from nybble.models.load_quantizer import QuantizeOnLoad, UnusableWeight
    except ImportError as error:
        raise ModelError(f"loading models needs nybble's `hf` extra: {error}") from error

    if quiet:
        logging.set_verbosity_error()
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
    _check_folder(name)
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ModelError(f"{name} is quantized already; give the unquantized model")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=_dtype_for(place),
            device_map={"": place},
            trust_remote_code=False,
            output_loading_info=True,
            **({} if quant is None else {"quantization_config": QuantizeOnLoad(quant)}),
        )
    except ModelError:
        raise
    # The hub, safetensors, tokenizers and transformers each have exceptions of their own.
    except (Exception, UnusableWeight) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"cannot load model {name!r}: {cause}") from error
    model, info = loaded
    if any(key.endswith((".SCB", ".absmax")) for key in info["unexpected_keys"]):
        raise ModelError(f"{name} holds quantized weights; give the unquantized model")
    if missing := sorted(info["missing_keys"]):
        raise ModelError(
            f"the checkpoint of {name} lacks {len(missing)} weights: {missing[0]}, ..."
        )
    return LoadedModel(
        model.eval(), tokenizer, None if quant is None else model.hf_quantizer.report
    )


def _check_folder(name: str) -> None:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise ModelError(f"{name} is not a model folder: it has no config.json")
    elif os.path.exists(name) or os.path.isabs(name) or name.startswith((".", "~")):
        raise ModelError(f"there is no model folder {name}")


def _dtype_for(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32  # most CPUs multiply 16-bit floats several times more slowly
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16
