"""Tokens a second of a language model, quantized and not, through transformers' `generate`."""

import functools
from typing import Any

import torch

from nybble.models.generation import generate
from nybble.models.loading import load_model

import harness

PROMPT = "Write a long story about a lighthouse keeper."
# Of the layers, and of the embeddings and the output head.
FORMATS = {
    "unquantized": (None, None),
    "nf4": ("nf4", None),
    "nf4, int8 head": ("nf4", "int8"),
    "int8": ("int8", None),
}


def tokens_per_second(loaded: Any, tokens: int) -> float:
    result = generate(loaded.model, loaded.tokenizer, PROMPT, tokens, lambda text: None)
    return result.tokens_per_second or 0.0


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()
    device, results = torch.device(options.device), harness.Results()
    harness.describe_machine(device)
    timers = {
        name: functools.partial(
            tokens_per_second,
            load_model(options.model, quant, options.device, quiet=True, embeddings=embeddings),
            options.tokens,
        )
        for name, (quant, embeddings) in FORMATS.items()
    }
    for labels in harness.thread_counts(options):
        rates = harness.take_turns(timers, rounds=5)
        ratios = {
            f"x unquantized ({name})": rate / rates["unquantized"]
            for name, rate in list(rates.items())[1:]
        }
        results.add(labels, rates, ratios)
    results.save(options.json)


if __name__ == "__main__":
    main()
