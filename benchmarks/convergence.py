"""Compare the losses that nybble's optimizers reach with those of PyTorch's in float32.

It trains a small byte-level transformer from scratch, or fine-tunes all weights of a model. The
default text is the language reference that comes with Python; its last tenth is held out.
"""

import argparse
import functools
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import nybble

CONTEXT, BATCH, HEADS = 64, 24, 4
TUNING_TOKENS = 128
MUON = {"adjust_lr_fn": "match_rms_adamw"}  # so that AdamW's learning rate serves
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamW8bit": nybble.optim.AdamW8bit,
    "AdamW4bit": functools.partial(nybble.optim.AdamW4bit, step_in_backward=True),
    "Muon": functools.partial(nybble.optim.Muon32bit, **MUON),
    "Muon8bit": functools.partial(nybble.optim.Muon8bit, **MUON),
}
Run = tuple[list[float], float]  # the loss at each step, and the held-out loss at the end


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, 0.0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """Return the mean loss of predicting each next byte."""
        x = self.embedding(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten())


def reference_text() -> bytes:
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()  # topics repeat each other


def fit(model: nn.Module, loss_of: Any, factory: Any, batches: Tensor, lr: float) -> list[float]:
    optimizer, losses = factory(model.named_parameters(), lr=lr, weight_decay=0.1), []
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lr, len(batches), cycle_momentum=False
    )
    for batch in batches:
        (loss := loss_of(batch)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train(
    factory: Any, text: bytes, steps: int, width: int = 128, layers: int = 2, seed: int = 0
) -> Run:
    data = torch.tensor(list(text))
    training, held_out = data.tensor_split([len(data) * 9 // 10])
    windows = training.unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(seed)
    model = Transformer(width, layers)
    losses = fit(model, model, factory, windows[torch.randint(len(windows), (steps, BATCH))], 3e-3)
    with torch.no_grad():
        return losses, model(held_out.unfold(0, CONTEXT + 1, CONTEXT)[:1024]).item()


def fine_tune(name: str, factory: Any, text: bytes, steps: int, seed: int) -> Run:
    model, tokenizer, _ = nybble.load_model(name, None, "cpu", quiet=True)
    tokens = torch.tensor(tokenizer(text.decode(), verbose=False).input_ids)
    windows = tokens.unfold(0, TUNING_TOKENS, TUNING_TOKENS)[:, None]
    training, held_out = windows.tensor_split([len(windows) * 9 // 10])
    torch.manual_seed(seed)

    def loss_of(batch: Tensor) -> Tensor:
        return model(batch, labels=batch).loss

    losses = fit(model, loss_of, factory, training[torch.randint(len(training), (steps,))], 1e-4)
    with torch.no_grad():
        return losses, loss_of(held_out[::4, 0]).item()


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), dpi=110, layout="constrained")
    labels = {"xlabel": "step", "ylabel": "training loss, mean of 10 steps"}
    axes = figure.subplots(subplot_kw=labels)
    for name, seeds in runs.items():
        means = torch.tensor([losses for losses, _ in seeds]).mean(0).unfold(0, 10, 1).mean(dim=1)
        axes.plot(range(10, len(means) + 10), means, "--" if "bit" in name else "-", label=name)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--model", help="fine-tune this model")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, help="draw the curves to this file")
    options = parser.parse_args()
    text = options.text.read_bytes() if options.text else reference_text()
    run, runs = functools.partial(fine_tune, options.model) if options.model else train, {}
    for name in options.optimizers:
        runs[name] = [run(OPTIMIZERS[name], text, options.steps, seed=x) for x in options.seed]
        ends = [held_out for _, held_out in runs[name]]
        each = ", ".join(f"{end:.4f}" for end in ends)
        print(f"{name}: held out {sum(ends) / len(ends):.4f} ({each})", flush=True)
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
