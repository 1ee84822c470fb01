"""Small real architectures with random weights."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "<eos>", "user", "assistant", *(f"w{index}" for index in range(92))]


def llama(**overrides):
    settings = {
        "vocab_size": len(WORDS),
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 64,
        "eos_token_id": None,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | overrides)).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def tokenizer(chat=True):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")
    if chat:
        wrapped.chat_template = (
            "user {{ messages[0].content }}{% if add_generation_prompt %} assistant{% endif %}"
        )
    return wrapped


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def tokens(device="cpu"):
    return torch.arange(4, 28, device=device).view(2, 12)
