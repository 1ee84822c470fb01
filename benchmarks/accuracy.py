"""KL divergence from the float32 model, in nats a token, by each method and in bitsandbytes."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import nybble
from nybble.models.calibrate import texts
from nybble.models.evaluate.evaluation import log_probabilities

import harness

VARIANTS: dict[str, dict[str, Any]] = {
    "absmax": {"method": "absmax"},
    "search-uncalibrated": {"method": "search", "calibration": False},
    "search": {"method": "search"},
    "gptq": {"method": "gptq"},
    "distill": {"method": "distill"},
    "gptq-signed": {"method": "gptq", "signed_scales": True},
    "distill-signed": {"method": "distill", "signed_scales": True},
    "gptq-int8-embeddings": {"method": "gptq", "embeddings": "int8", "head": "int8"},
}


def with_peer_layers(bnb: Any, model: Any, quant: str, names: tuple[str, ...]) -> Any:
    for name in names:
        old = model.get_submodule(name)
        weight = old.weight if isinstance(old, torch.nn.Linear) else old.weight.T
        sizes = weight.shape[1], weight.shape[0], old.bias is not None
        if quant == "int8":
            new = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0)
        else:
            new = bnb.nn.Linear4bit(*sizes, weight.dtype, quant_type=quant)
        new.load_state_dict(old.state_dict() | {"weight": weight})
        model.set_submodule(name, new.to(weight.device))
    return model.eval()  # in training mode its CPU layer leaves the input unquantized


@torch.no_grad()
def divergences(models: dict[str, Any], reference: Any, windows: list[Tensor]) -> dict[str, float]:
    totals, tokens = dict.fromkeys(models, 0.0), 0
    for window in windows:
        exact = log_probabilities(reference, window, "the reference")
        tokens += len(exact)
        for name, model in models.items():
            totals[name] += float(
                exact.exp().mul_(exact - log_probabilities(model, window, name)).sum()
            )
    return {name: total / tokens for name, total in totals.items()}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+", default=[texts.EVALUATION_TEXT])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--quant", nargs="+", default=["nf4"])
    parser.add_argument("--experts", action="store_true", help="quantize fused experts too")
    parser.add_argument(
        "--variants", nargs="+", choices=[*VARIANTS, "bnb"], default=["bnb", "search", "gptq"]
    )
    options = parser.parse_args()
    bnb, results = harness.peer() if "bnb" in options.variants else None, harness.Results()
    reference, tokenizer, _ = nybble.load_model(options.model, None, options.device, quiet=True)
    reference.float()

    for quant in options.quant:
        models, reports = {}, {}
        for variant, settings in VARIANTS.items():
            if variant in ("absmax", *options.variants):
                models[variant] = copy.deepcopy(reference)
                reports[variant] = nybble.quantize_model(
                    models[variant], quant, experts=options.experts, **settings
                )
        if bnb is not None:
            names = reports["absmax"].quantized
            models["bnb"] = with_peer_layers(bnb, copy.deepcopy(reference), quant, names)
        for path in options.text:
            documents = texts.read_documents(path)
            windows = texts.leading_windows(documents, tokenizer, reference, options.tokens)
            found = divergences(models, reference, windows)
            for variant, value in found.items():
                labels = {"quant": quant, "text": path.name, "by": variant, "KL": round(value, 4)}
                results.add(labels, {}, {"/ absmax": value / found["absmax"]})
    results.save(options.json)


if __name__ == "__main__":
    main()
