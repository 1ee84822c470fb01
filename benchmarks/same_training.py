"""QLoRA on a real model with and without `accelerate`, and what multiplying in 8 bits costs.

Each variant starts from the same adapters and sees the same batches. The text is that of
`convergence.py`. Where there is no FP8, its roundings are made in float32.
"""

from typing import Any
from unittest import mock

import peft
import torch
from torch import Tensor

import nybble
from nybble.training import eight_bit

import harness
from convergence import reference_text

VARIANTS: dict[str, Any] = {
    "transformers": None,
    "accelerated": {},
    "int8": {"compute": "int8"},
    "fp8": {"compute": "fp8"},
}


def run(options: Any, accelerating: Any) -> tuple[Tensor, Tensor, float]:
    """Return the untrained log probabilities, each step's loss, and the held-out loss."""
    model, tokenizer, _ = nybble.load_model(options.model, "nf4", options.device, quiet=True)
    tokens = torch.tensor(tokenizer(reference_text().decode(), verbose=False).input_ids)
    windows = tokens.to(model.device).unfold(0, eight_bit.MIN_ROWS, eight_bit.MIN_ROWS)[:, None]
    training, held_out = windows.tensor_split([len(windows) * 9 // 10])
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    if accelerating is not None:
        nybble.accelerate(model, **accelerating)
    with torch.no_grad():
        untrained = torch.cat([model(x).logits[0].float().log_softmax(1) for x in held_out[:2]])

    optimizer = nybble.optim.AdamW8bit([x for x in model.parameters() if x.requires_grad], 2e-4)
    losses = []
    for batch in training[torch.randint(len(training), (options.steps,))]:
        (loss := model(batch, labels=batch, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        ends = [model(x, labels=x, use_cache=False).loss.item() for x in held_out]
    return untrained, torch.tensor(losses), sum(ends) / len(ends)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    options, first = parser.parse_args(), None
    for name, accelerating in VARIANTS.items():
        with mock.patch.object(eight_bit, "has_fp8", return_value=True):
            found, losses, end = run(options, accelerating)
        exact, usual = first = first or (found, losses)
        divergence = (exact.exp() * (exact - found)).sum(1).mean()
        print(
            f"{name}: KL {divergence:.4f}, held-out loss {end:.4f}, "
            f"largest difference of a step's loss {(losses - usual).abs().max():.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
