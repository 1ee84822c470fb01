"""Whether an 8-bit optimizer makes a loss fall."""

import torch

from nybble.ops.selection import use_backend
from nybble.optim import AdamW8bit

_STEPS = 12


def check_learning(name: str, device: torch.device) -> tuple[list[float], str | None]:
    """Fit a linear map on backend `name`. Return the first and last loss, and what went wrong."""
    try:
        with use_backend(name), torch.enable_grad():
            first, last = _fit(device)
    except Exception as error:  # a driver or a compiler can raise anything
        return [], f"an optimizer step raised {type(error).__name__}: {error}"
    if last < first / 2:
        return [first, last], None
    return [first, last], f"{_STEPS} optimizer steps took the loss from {first:.3f} to {last:.3f}"


def _fit(device: torch.device) -> tuple[float, float]:
    generator = torch.Generator().manual_seed(0)
    inputs, wanted = (
        torch.randn(rows, 64, generator=generator, dtype=torch.float32, device="cpu").to(device)
        for rows in (256, 80)
    )
    weight = torch.nn.Parameter(torch.zeros_like(wanted))
    optimizer, losses = AdamW8bit([weight], lr=0.1), []
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = (inputs @ (weight - wanted).T / 8).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[0], losses[-1]
