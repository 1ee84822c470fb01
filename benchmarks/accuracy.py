"""KL divergence from the float32 model, in nats a token, of nybble's and bitsandbytes' layers."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nybble
from nybble.models.loading import load_model

import harness

WINDOW = 512


def with_peer_layers(bnb: Any, model: Any, quant: str, names: tuple[str, ...]) -> Any:
    for name in names:
        old = model.get_submodule(name)
        sizes = old.in_features, old.out_features, old.bias is not None
        if quant == "int8":
            new = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0)
        else:
            new = bnb.nn.Linear4bit(*sizes, old.weight.dtype, quant_type=quant)
        new.load_state_dict(old.state_dict())
        model.set_submodule(name, new.to(old.weight.device))
    return model.eval()  # in training mode its CPU layer leaves the input unquantized


@torch.no_grad()
def divergence(model: Any, reference: Any, windows: Tensor) -> float:
    total = 0.0
    for window in windows.split(1):
        ours, exact = (item(window).logits.float().log_softmax(-1) for item in (model, reference))
        total += float((exact.exp() * (exact - ours)).sum())
    return total / windows.numel()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--quant", nargs="+", default=["int8", "nf4", "fp4"])
    options = parser.parse_args()
    bnb, results = harness.peer(), harness.Results()
    reference, tokenizer, _ = load_model(options.model, None, options.device, quiet=True)
    text = " ".join(options.text.read_text().split())
    tokens = tokenizer(text, return_tensors="pt")["input_ids"][0, : 8 * WINDOW]
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW).to(options.device)
    reference.float()

    for quant in options.quant:
        models = {"nybble": copy.deepcopy(reference)}
        names = nybble.quantize_model(models["nybble"], quant).quantized
        if bnb is not None:
            models["bnb"] = with_peer_layers(bnb, copy.deepcopy(reference), quant, names)
        found = {name: divergence(model, reference, windows) for name, model in models.items()}
        labels = {"quant": quant, "tokens": windows.numel()}
        labels |= {name: round(value, 4) for name, value in found.items()}
        results.add(labels, {}, {"nybble / bnb": found["nybble"] / found["bnb"]} if bnb else {})
    results.save(options.json)


if __name__ == "__main__":
    main()
