"""How much of a small QLoRA fine-tune survives each way of merging it."""

import copy
from pathlib import Path
from typing import Any

import peft
import torch

import nybble
from nybble.models import texts
from nybble.models.calibrate.batches import ModelInput
from nybble.models.evaluation import evaluate
from nybble.models.merge.survival import OutputProbe

import harness

STEPS, STEP_TOKENS, HELD_OUT_WINDOWS, LEARNING_RATE = 20, 256, 4, 2e-4


def fine_tuned(model: Any, tokens: torch.Tensor) -> Any:
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE)
    for step in tokens.to(model.device).split(STEP_TOKENS)[:STEPS]:
        adapted(step[None], labels=step[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return adapted.eval()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("text", type=Path, help="to tune on its start, and measure on what follows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    model, tokenizer, _ = nybble.load_model(options.model, "nf4", options.device, quiet=True)
    limit = STEPS * STEP_TOKENS + HELD_OUT_WINDOWS * texts.WINDOW
    windows = texts.leading_windows(texts.read_documents(options.text), tokenizer, model, limit)
    seen, unseen = torch.cat(windows[:-HELD_OUT_WINDOWS]), windows[-HELD_OUT_WINDOWS:]
    results = harness.Results()
    adapted = fine_tuned(model, seen.view(-1))
    probe = OutputProbe(ModelInput((torch.cat(unseen),), {}))
    tuned = probe.observe(adapted)
    with adapted.disable_adapter():
        untuned = probe.observe(adapted)

    def show(name: str, item: Any) -> None:
        share, _, kl = probe.survival(untuned, tuned, probe.observe(item))
        figures = {"perplexity": evaluate(item, unseen).perplexity, "survived": share}
        results.add({"model": name}, {}, figures | {"1000 KL": 1000 * kl})

    with adapted.disable_adapter():
        show("NF4 base", adapted)
    show("with the adapter", adapted)
    own_text = [tokenizer.decode(seen.view(-1))]
    for name, settings in {
        "merged, bfloat16": {},
        "merged, NF4 by absmax": {"quant": "nf4", "method": "absmax"},
        "merged, NF4 by gptq": {"quant": "nf4", "method": "gptq"},
        "merged, NF4 by gptq on its own text": {"quant": "nf4", "calibration": own_text},
    }.items():
        show(name, nybble.merge_lora(copy.deepcopy(adapted), **settings).model.float())
    results.save(options.json)


if __name__ == "__main__":
    main()
