"""Makes checkpoints with the formats' own tools, and records the weights that those read back.

    PYTHONPATH=tests python -m support.other_tools OUT [MODEL] [VARIANT ...]

It needs llmcompressor, gptqmodel and torchao, but not nybble. Without MODEL, or with "tiny", it
makes `tests/fixtures/published`. Each folder gets `digests.json`, by the weights' names.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

GPTQMODEL = {
    "gptq-4-reordered": ("GPTQConfig", {"sym": False, "desc_act": True, "act_group_aware": False}),
    "gptq-4-v2": ("GPTQConfig", {"sym": False, "format": "gptq_v2"}),
    "gptq-8-rows": ("GPTQConfig", {"bits": 8, "group_size": -1, "act_group_aware": False}),
    "gptq-mixed": ("GPTQConfig", {"dynamic": {r".*\.mlp\..*": {"bits": 8, "group_size": 64}}}),
    "awq": ("AWQConfig", {"sym": False}),
}
_GROUPS = {"strategy": "group", "group_size": 32}
LLM_COMPRESSOR = {
    "ct-int4": ("W4A16", _GROUPS),
    "ct-int4-zeros": ("W4A16_ASYM", _GROUPS),
    "ct-int4-reordered": ("W4A16", _GROUPS | {"actorder": "group"}),  # needs llmcompressor 0.9
    "ct-int8-packed": ("W8A16", {"strategy": "channel", "group_size": None}),
    "ct-int8": ("W8A8", {}),
    "ct-fp8-tensor": ("FP8", {}),
    "ct-fp8-rows": ("FP8_DYNAMIC", {}),
    "ct-fp8-blocks": ("FP8_BLOCK", {"block_structure": [32, 32]}),
    "ct-nvfp4": ("NVFP4", {}),
    "ct-mxfp4": ("MXFP4A16", {}),
}


def digest(values):
    """A zero has no sign here."""
    data = (values.detach().cpu() + 0).contiguous().view(torch.uint8).numpy()
    return f"{str(values.dtype).removeprefix('torch.')} {hashlib.sha256(data).hexdigest()[:16]}"


def _samples(model):
    size = transformers.AutoConfig.from_pretrained(model).vocab_size
    return [
        {"input_ids": x, "attention_mask": [1] * 64} for x in torch.randint(size, (8, 64)).tolist()
    ]


def by_gptqmodel(model, out, kind, options):
    import gptqmodel

    config = getattr(gptqmodel, kind)(**{"bits": 4, "group_size": 32, "device": "cpu"} | options)
    made = gptqmodel.GPTQModel.load(model, config)
    backend = gptqmodel.BACKEND.AWQ_TORCH if kind == "AWQConfig" else gptqmodel.BACKEND.GPTQ_TORCH
    made.quantize(_samples(model), backend=backend)
    made.save(str(out))
    read = gptqmodel.GPTQModel.load(str(out), device="cpu", backend=backend, dtype=torch.float16)
    return {
        name: layer(torch.eye(layer.in_features, dtype=torch.float16)).T
        for name, layer in read.model.named_modules()
        if hasattr(layer, "qweight")
    }


def by_llm_compressor(model, out, preset, changes):
    import datasets
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization

    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump()
    scheme["weights"] |= changes
    if preset == "FP8_BLOCK":
        scheme["input_activations"]["group_size"] = 32
    kind = quantization.GPTQModifier if "actorder" in changes else quantization.QuantizationModifier
    options = {"actorder": changes["actorder"]} if "actorder" in changes else {}
    recipe = kind(config_groups={"group_0": scheme}, ignore=["lm_head"], **options)
    made = oneshot(model=model, recipe=recipe, dataset=datasets.Dataset.from_list(_samples(model)))
    made.save_pretrained(out, save_compressed=True)
    return _read_layer_by_layer(out) if options else read_by_compressed_tensors(out)


def _read_layer_by_layer(folder):
    """The version that writes activation order cannot load it into a model."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    layers, settings = {}, QuantizationArgs(num_bits=4, **_GROUPS)
    for key, tensor in load_file(folder / "model.safetensors").items():
        layers.setdefault(key.rpartition(".")[0], {})[key.rpartition(".")[2]] = tensor
    read = PackedQuantizationCompressor().decompress_weight
    return {name: read(x, settings) for name, x in layers.items() if "weight_packed" in x}


def read_by_compressed_tensors(folder):
    floats = transformers.CompressedTensorsConfig(run_compressed=False)
    read = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=floats)
    return {name: x.weight for name, x in read.named_modules() if name.endswith("_proj")}


def by_torchao(model, out, block):
    """It has the arithmetic of FP8 checkpoints, but does not write their container."""
    from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor

    shutil.copytree(model, out)
    tensors, found = load_file(out / "model.safetensors"), {}
    sharing = {"tensor": PerTensor(), "rows": PerRow(), "blocks": PerBlock([32, 32])}[block]
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        made = Float8Tensor.from_hp(tensors[key], granularity=sharing)
        name = f"{key}_scale_inv" if block == "blocks" else f"{key}_scale"
        tensors |= {
            key: made.qdata,
            name: made.scale.squeeze() if block == "tensor" else made.scale,
        }
        found[key.removesuffix(".weight")] = made.dequantize(torch.float32)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    if block == "rows":
        settings = {"quant_method": "fbgemm_fp8"}
    _rewrite(
        out, tensors, settings | ({"weight_block_size": [32, 32]} if block == "blocks" else {})
    )
    return found


def mxfp4(model, out):
    """torchao rounds the experts of a small gpt-oss, and transformers reads them back."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    config = transformers.GptOssConfig(**_TINY, num_local_experts=2, num_experts_per_tok=1)
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(out)
    tensors = load_file(out / "model.safetensors")
    for key in (stacks := [key for key, tensor in tensors.items() if tensor.dim() == 3]):
        scales, codes = to_mx(tensors.pop(key).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{key}_blocks"] = codes.view(torch.uint8).unflatten(2, (-1, 16))
        tensors[f"{key}_scales"] = scales.view(torch.uint8)
    _rewrite(out, tensors, {"quant_method": "mxfp4"})
    floats = transformers.Mxfp4Config(dequantize=True)
    read = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=floats)
    return {key: read.get_parameter(key) for key in stacks}


def _rewrite(out, tensors, settings):
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    config = json.loads((out / "config.json").read_text()) | {"quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config))


_TINY = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
_TINY |= {"tie_word_embeddings": True, "eos_token_id": None, "initializer_range": 0.2}
VARIANTS = {
    **{name: (by_gptqmodel, *rest) for name, rest in GPTQMODEL.items()},
    **{name: (by_llm_compressor, *rest) for name, rest in LLM_COMPRESSOR.items()},
    **{f"fp8-{block}": (by_torchao, block) for block in ("tensor", "rows", "blocks")},
    "mxfp4": (mxfp4,),
}


def _tiny_model(folder):
    from support import tiny_models

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TINY)).bfloat16()
    model.model.layers[0].self_attn.o_proj.weight.data[::3].abs_()  # for zero points of 0
    tiny_models.save(model, folder)
    tokenizer = tiny_models.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token = "<eos>"
    tokenizer.save_pretrained(folder)
    return folder


def main(out, model="tiny", *names):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        source = _tiny_model(f"{scratch}/tiny") if model == "tiny" else model
        for name in names or VARIANTS:
            (make, *arguments), made = VARIANTS[name], Path(scratch, name)
            digests = {key: digest(x) for key, x in make(source, made, *arguments).items()}
            config = json.loads((made / "config.json").read_text())
            config["quantization_config"].pop("meta", None)  # which has this machine's paths
            (folder := Path(out, name)).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(made / "model.safetensors", folder / "model.safetensors")
            (folder / "config.json").write_text(json.dumps(config) + "\n")
            (folder / "digests.json").write_text(json.dumps(digests) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
