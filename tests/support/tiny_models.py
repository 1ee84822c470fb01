"""Small real architectures with random weights."""

import random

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


def trained_looking(model):
    """Random weights give inputs that are white. Real ones have strong, correlated directions."""
    with torch.no_grad():
        table = model.get_input_embeddings().weight
        table.copy_(torch.randn(len(table), 8) @ torch.randn(8, table.shape[1]) * 0.01 + table / 4)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 and name.endswith("weight"):
                parameter.mul_(torch.randn_like(parameter).exp())
    return model


def experts(architecture="mixtral"):
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(WORDS),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_local_experts=8,
        num_experts_per_tok=2,
        pad_token_id=None,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def text(words=2000):
    return " ".join(random.choices(WORDS[4:], k=words))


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


def checkpointed(model, **options):
    """Later versions of transformers have renamed the method."""
    renamed = getattr(model, "activation_checkpointing_enable", None)
    (renamed or model.gradient_checkpointing_enable)(options or None)
    return model
