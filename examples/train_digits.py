"""Train a two-layer int8 network with Adam8bit on scikit-learn's digits, beside a float32 one."""

import argparse

import torch
from sklearn.datasets import load_digits

import nybble

HIDDEN, BATCH = 512, 64
Data = tuple[torch.Tensor, torch.Tensor]


def load(device: str) -> tuple[Data, Data]:
    """Return the images and labels to train on, and the quarter that is held out."""
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    held_out = torch.arange(len(labels), device=device) % 4 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def train(quantized: bool, epochs: int = 20, device: str = "cpu", seed: int = 0) -> float:
    """Return the held-out accuracy, in percent."""
    linear = nybble.nn.Linear8bitLt if quantized else torch.nn.Linear
    adam = nybble.optim.Adam8bit if quantized else torch.optim.Adam
    (images, labels), (test_images, test_labels) = load(device)

    torch.manual_seed(seed)
    model = torch.nn.Sequential(linear(64, HIDDEN), torch.nn.ReLU(), linear(HIDDEN, 10)).to(device)
    optimizer = adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).to(device).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()

    with torch.no_grad():
        return 100 * (model.eval()(test_images).argmax(dim=1) == test_labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    full, quantized = train(False, **options), train(True, **options)
    print(f"held-out accuracy: float32 with Adam {full:.1f}%, int8 with Adam8bit {quantized:.1f}%")
    if quantized < full - 1:
        raise SystemExit("the int8 network is more than one point behind")


if __name__ == "__main__":
    main()
