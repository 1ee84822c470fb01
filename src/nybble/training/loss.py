"""The output layer and the cross entropy, a few rows at a time, so the logits never exist whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nybble import ops
from nybble.ops.checks import check_indices
from nybble.training.functions import Projection
from nybble.training.products import Masks, Products, Sums, of_rows, row_chunks

# Logits in a chunk. Each chunk reads the whole weight, which a GPU hides only behind many rows.
CHUNK = {"cpu": 1 << 24}
_CHUNK_ON_GPUS = 1 << 27


class Head(NamedTuple):
    """The logits `scale * layer(hidden)`, or with a cap `cap * tanh(scale * layer(hidden))`."""

    hidden: Tensor  # a matrix
    products: Products
    masks: Masks
    scale: float = 1.0
    cap: float = 0.0

    @property
    def classes(self) -> int:
        return self.products.linears[0].weight.shape[0]

    def logits(self) -> Tensor:
        logits, _ = self.products.forward(self.hidden.detach(), self.masks)
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits.tanh_().mul_(self.cap) if self.cap else logits

    def gradients(self, grad: Tensor) -> list[Any]:
        """Return those of `hidden` and of the parameters, for the gradient of the logits."""
        grad = grad.reshape(-1, self.classes) * self.scale
        if self.cap:
            grad *= self.cap - self.logits().float().square() / self.cap
        low = self.products.low(self.hidden, self.masks)
        grad = grad.to(self.products.dtype)
        projection = Projection(None, self.products)
        grad_x, others = projection.backward(self.hidden, low, grad, self.masks, True)
        return [grad_x, *others]


def _sweep(
    head: Head, targets: Tensor, ignored: int, gain: Tensor, differentiates: bool
) -> tuple[Tensor, list[Any]]:
    """Return the sum of the losses, and `gain` times its gradients."""
    products, losses = head.products.with_cast_weights(), []
    most = CHUNK.get(targets.device.type, _CHUNK_ON_GPUS) // head.classes
    chunks = row_chunks(len(targets), most)
    sums, projection = Sums(head.hidden, len(chunks)), Projection(None, products)
    for rows in chunks:
        x, masks = head.hidden[rows], of_rows(head.masks, rows)
        scores, low = products.forward(x, masks)
        losses.append(ops.cross_entropy(scores, targets[rows], ignored, head.scale, head.cap, gain))
        if differentiates:
            sums.add(rows, *projection.backward(x, low, scores, masks, True))
        del scores
    return torch.cat(losses).sum(), [sums.input, *sums.parameters]


class _CrossEntropy(torch.autograd.Function):
    """It finds the gradients with the loss, which saves computing the logits twice.

    In float16 they would underflow without the gradient scaler's factor, so they wait for that.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, targets: Tensor, ignored: int, *rest: Any) -> Tensor:
        is_early = rest[0] and head.products.dtype != torch.float16
        one = targets.new_ones(1, dtype=torch.float32)
        loss, grads = _sweep(head, targets, ignored, one, is_early)
        ctx.later = None if is_early else (head, targets, ignored)
        ctx.save_for_backward(*grads)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        gain = grad.reshape(1)  # without a dimension it would be rounded to the other's dtype
        if ctx.later:
            head, targets, ignored = ctx.later
            _, grads = _sweep(head, targets, ignored, gain, True)
        else:
            grads = [torch.mul(x, gain, out=torch.empty_like(x)) for x in ctx.saved_tensors]
        return None, None, None, None, *grads


def summed_cross_entropy(head: Head, targets: Tensor, ignored: int) -> Tensor:
    targets = targets.contiguous()
    if targets.is_cpu:  # a GPU would have to wait for the host to learn which rows count
        (rows,) = (targets != ignored).nonzero(as_tuple=True)
        check_indices("labels", targets[rows], head.classes)
        if 0 < len(rows) < len(targets):
            masks = of_rows(head.masks, rows)
            head, targets = head._replace(hidden=head.hidden[rows], masks=masks), targets[rows]
    inputs = head.hidden, *head.products.parameters
    differentiates = torch.is_grad_enabled() and any(item.requires_grad for item in inputs)
    return _CrossEntropy.apply(head, targets, ignored, differentiates, *inputs)
