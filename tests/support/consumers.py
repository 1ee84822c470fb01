"""Loading models through transformers' own support for bitsandbytes."""

import torch
import transformers

QUANTS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True},
    "nested": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_quant_storage": torch.bfloat16,
    },
    "int8": {"load_in_8bit": True},
}


def load(folder, device, quant=None, kind=transformers.AutoModelForCausalLM, **options):
    if quant is not None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**QUANTS[quant])
    options = {"dtype": torch.float32, "device_map": {"": str(device)}} | options
    return kind.from_pretrained(folder, **options)


def kinds_of_layer(model):
    return {type(module) for module in model.modules() if isinstance(module, torch.nn.Linear)}
