"""From a stored model and a stored adapter to a merged folder."""

import os
import warnings
from typing import Any, cast

import torch

from nybble.errors import ModelError
from nybble.models.annotations import AdaptedModel, Model
from nybble.models.calibrate.texts import read_documents
from nybble.models.hub.folders import save_model, staged_folder
from nybble.models.hub.loading import load_model
from nybble.models.hub.sources import Source, explained, is_path
from nybble.models.merge.lora import MergeReport, merge_lora
from nybble.models.quantize.report import some_of


def merge_to_folder(
    base: str | None,
    adapter: str,
    out: str | os.PathLike[str],
    *,
    base_quant: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    **options: Any,
) -> MergeReport:
    """`base` is by default the model that the adapter names. `options` are `merge_lora`'s."""
    with explained(f"load adapter {adapter!r}"):
        import peft

        if is_path(adapter) and not os.path.isfile(os.path.join(adapter, "adapter_config.json")):
            raise ModelError(f"{adapter} is not an adapter folder: it has no adapter_config.json")
        named = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    if not (base := base or named):
        raise ModelError(f"{adapter} does not name its base model; give MODEL")
    stored_dtype = Source(base, trust_remote_code).config().dtype
    options.setdefault("dtype", torch.float16 if stored_dtype == torch.float16 else torch.bfloat16)
    files = [options[name] for name in ("text", "calibration") if options.get(name)]
    for file in files:
        read_documents(file)  # fails before the model is loaded
    with staged_folder(out, force, [base, adapter, *files]) as folder:
        model, tokenizer, _ = load_model(
            base, base_quant, device, trust_remote_code=trust_remote_code
        )
        if Source(adapter).file("tokenizer_config.json"):  # it may have a new chat template
            tokenizer = Source(adapter, trust_remote_code).tokenizer()
        with explained(f"merge {adapter} into {base}"):
            merged, report = merge_lora(
                _with_adapter(model, adapter), tokenizer=tokenizer, **options
            )
        with explained(f"write {os.fspath(out)}"):
            save_model(cast(Model, merged), tokenizer, folder)
    return report


def _with_adapter(model: Model, adapter: str) -> AdaptedModel:
    """peft only warns of weights that are missing, and ignores those left over."""
    import peft

    tensors = peft.load_peft_weights(adapter, device="cpu")
    table = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is table)
    for key, tensor in tensors.items():
        is_table = key.endswith((f"{name}.weight", f"{name}.base_layer.weight"))
        if is_table and len(tensor) != table.num_embeddings:  # tokens were added for the tuning
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    config = peft.PeftConfig.from_pretrained(adapter)
    config.inference_mode = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of settings that it corrects by itself
        adapted = peft.PeftModel(model, config)
        result = adapted.load_adapter(adapter, "default", torch_device=str(model.device))
    if unfit := [*result.missing_keys, *result.unexpected_keys]:
        raise ModelError(f"the adapter {adapter} does not fit the model: {some_of(unfit)}")
    return adapted
