"""Makes `tests/fixtures/gguf`: a small model of each family through llama.cpp's own converter.

    PYTHONPATH=tests python -m support.llama_cpp_files OUT CONVERT_HF_TO_GGUF_PY

It needs sentencepiece. `logits.json` has what each model gave in transformers.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from support import tiny_models
from support.families import LLAMA3, LONGROPE, model_of

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_WHOLE = {"sliding_window": None}
_ROUTING = {"num_local_experts": 3}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
# GGUF has no place for some of the usual test models' settings. For Qwen3's mixture, the converter
# takes only a real vocabulary.
FAMILIES = {
    "llama": {
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5},
        "max_position_embeddings": 1 << 17,
    },
    "mixtral": _WHOLE | _ROUTING,
    "qwen2": _WHOLE | {"use_sliding_window": False, "layer_types": None},
    "qwen3": {"head_dim": 32, "rope_parameters": _YARN | {"rope_theta": 1e4}},
    "granite": {},
    "granitemoe": _ROUTING,
    "gemma2": {"query_pre_attn_scalar": 16, "num_hidden_layers": 2},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "phi3": {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75, "rope_theta": 1e4}},
}


def main(out, converter):
    import sentencepiece

    torch.manual_seed(0)
    logits = {}
    Path(out).mkdir(exist_ok=True)
    for family, changes in FAMILIES.items():
        with tempfile.TemporaryDirectory() as scratch:
            model, folder = model_of(family, **_SMALL | changes), f"{scratch}/{family}"
            for parameter in model.parameters():
                parameter.data = parameter.data.bfloat16().float()
            model.save_pretrained(folder)
            with open(f"{folder}/tokenizer.model", "wb") as file:
                words = iter(tiny_models.WORDS[2:])
                options = {"vocab_size": 96, "model_type": "bpe", "model_writer": file}
                sentencepiece.SentencePieceTrainer.train(sentence_iterator=words, **options)
            options = "--outfile", f"{out}/{family}.gguf", "--outtype", "bf16"
            subprocess.run([sys.executable, converter, folder, *options], check=True)
        logits[family] = [
            round(x, 5) for x in model(tiny_models.tokens()).logits[0, -1, :16].tolist()
        ]
    Path(out, "logits.json").write_text(json.dumps(logits) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
