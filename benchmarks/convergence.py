"""Train a small byte-level transformer with AdamW and with AdamW8bit, and compare their losses.

The default text is the language reference that comes with Python; its last tenth is held out.
"""

import argparse
import pydoc_data.topics
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import nybble

CONTEXT, BATCH, HEADS = 64, 24, 4
OPTIMIZERS = {"AdamW": torch.optim.AdamW, "AdamW8bit": nybble.optim.AdamW8bit}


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


def train(
    factory: Any, text: bytes, steps: int, width: int = 128, layers: int = 2, seed: int = 0
) -> tuple[list[float], float]:
    """Return the loss at each step, and the held-out loss at the end."""
    data = torch.tensor(list(text))
    training, held_out = data.tensor_split([len(data) * 9 // 10])
    windows = training.unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(seed)
    model, losses = Transformer(width, layers), []
    optimizer = factory(model.parameters(), lr=3e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, cycle_momentum=False)
    for batch in torch.randint(len(windows), (steps, BATCH)):
        optimizer.zero_grad()
        loss = model(windows[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, model(held_out.unfold(0, CONTEXT + 1, CONTEXT)[:1024]).item()


def plot(runs: dict[str, tuple[list[float], float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xlabel": "step", "ylabel": "training loss, mean of 10 steps"}
    )
    for (name, (losses, held_out)), style in zip(runs.items(), ("-", "--"), strict=True):
        means = torch.tensor(losses).unfold(0, 10, 1).mean(dim=1)
        axes.plot(
            range(10, len(losses) + 1), means, style, label=f"{name}: {held_out:.3f} held out"
        )
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="draw both curves to this file")
    options = parser.parse_args()
    text = options.text.read_bytes() if options.text else reference_text()
    runs = {
        name: train(factory, text, options.steps, seed=options.seed)
        for name, factory in OPTIMIZERS.items()
    }
    for name, (losses, held_out) in runs.items():
        late = statistics.mean(losses[-50:])
        print(f"{name}: last 50 steps {late:.4f}, held out {held_out:.4f}")
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
