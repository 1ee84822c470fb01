"""Teach the model in the given folder one sequence by Unsloth's QLoRA, and let it say it."""

import sys

from unsloth import FastLanguageModel  # isort: skip

import bitsandbytes as bnb
import torch

model, _ = FastLanguageModel.from_pretrained(sys.argv[1], max_seq_length=64, load_in_4bit=True)
model = FastLanguageModel.get_peft_model(model, r=16, lora_alpha=32)
assert bnb.nn.Linear4bit.__module__.startswith("nybble")
layers = [module for module in model.modules() if isinstance(module, bnb.nn.Linear4bit)]
assert [layer.weight.dtype for layer in layers] == [torch.uint8] * 14

tokens = torch.arange(4, 20, device=model.device)[None]
optimizer = bnb.optim.AdamW8bit([item for item in model.parameters() if item.requires_grad], 2e-3)
model.train()
for _ in range(25):
    optimizer.zero_grad()
    with torch.autocast("cuda", model.dtype, enabled=tokens.is_cuda):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()

FastLanguageModel.for_inference(model)
said = model.generate(input_ids=tokens[:, :4], max_new_tokens=12, do_sample=False)
assert torch.equal(said, tokens), (said, loss)
