"""Error feedback: each column is rounded so as to cancel the errors of those before it.

With X the layer's inputs and H = X'X = LL', the error of the output is |(W - Q) L|^2. L is lower
triangular, so column j of that product involves only the columns from j on. Rounding them from
the last to the first, each is one scalar problem a row. This is GPTQ (Frantar et al., 2022) in a
form that needs no inverse. The columns with the largest inputs are rounded first.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.formats import trellis
from nybble.formats.grid import Grid, Panel
from nybble.models.calibrate.panel_graph import PanelGraph

# What is added to each entry of H's diagonal: a share of that entry, and one of the diagonal's
# mean. It ties the result to the original weight, without which a few thousand tokens would be
# overfitted; refitting needs the most. Chosen on SmolLM2-135M-Instruct.
_OWN_SHARE = 0.1
_ROUNDING_SHARE = 0.03
_REFITTING_SHARE = 1.0
_PANEL = trellis.BLOCK  # columns whose errors are passed on in one product
_GRAM_PANEL = 256
_SHORT_COLUMN = 4096


def damping_of(diagonal: Tensor, share_of_mean: float = _ROUNDING_SHARE) -> Tensor:
    return _OWN_SHARE * diagonal + (share_of_mean * float(diagonal.mean()) or 1.0)


def importance_of(inputs: Tensor) -> Tensor:
    """Return what an error in each column costs, if no other column makes up for it."""
    squares = torch.linalg.vector_norm(inputs, dim=0).square()
    return squares + damping_of(squares)


def gram(inputs: Tensor) -> Tensor:
    """Return X'X for the inputs X [tokens, columns], multiplying one triangle only."""
    size = inputs.shape[1]
    result = inputs.new_empty(size, size)
    for start in range(0, size, _GRAM_PANEL):
        end = start + _GRAM_PANEL
        panel = inputs[:, start:end].T @ inputs[:, :end]
        result[:end, start:end], result[start:end, :end] = panel.T, panel
    return result


class InputStatistics:
    """Factors of the damped H, for all layers that read the same inputs [tokens, columns]."""

    def __init__(self, inputs: Tensor, refits: bool = False, is_rotated: bool = False) -> None:
        """With `is_rotated`, it rounds for formats that are."""
        hessian = gram(inputs)
        squares = hessian.diagonal().clone()
        hessian.diagonal().add_(damping_of(squares))
        self._order = _by_blocks(squares) if is_rotated else squares.argsort(stable=True)
        self._restore = self._order.argsort()
        ordered = (_rotated(hessian) if is_rotated else hessian)[self._order[:, None], self._order]
        self._factor = _factored(ordered)
        if refits:
            self._ridge = damping_of(squares, _REFITTING_SHARE)
            hessian.diagonal().copy_(squares + self._ridge)
            self._ridge_factor = _factored(hessian)

    def importance(self) -> Tensor:
        """Return what an error in each column costs, once later columns have made up for it."""
        return self._factor.diagonal().square()[self._restore]

    def refit(self, weight: Tensor, correlation: Tensor) -> Tensor:
        """Return the weight near `weight` that best maps the inputs X to outputs Y, given Y'X."""
        right = torch.addcmul(correlation, weight, self._ridge).T
        # `cholesky_solve` would copy the factor.
        right = torch.linalg.solve_triangular(self._ridge_factor, right, upper=False)
        right = torch.linalg.solve_triangular(self._ridge_factor.T, right, upper=True)
        return right.T

    def round(self, matrix: Tensor, grid: Grid) -> Tensor:
        """Return the uint8 ranks for `matrix` on `grid`."""
        # Transposed, so that each step works on contiguous memory.
        # A column of `errors` holds its weights until it is done.
        errors = grid.shifted(matrix, slice(None)).T[self._order].contiguous()
        ranks = torch.empty_like(errors, dtype=torch.uint8)
        round_panel = PanelGraph(grid) if errors.is_cuda else grid.round_panel
        for end in range(len(errors), 0, -_PANEL):
            start = max(0, end - _PANEL)
            diagonal = self._factor.diagonal()[start:end]
            feedback = self._factor[start:, start:end].T / diagonal[:, None]
            within, beyond = feedback.split([end - start, len(errors) - end], dim=1)
            wanted = torch.addmm(errors[start:end], beyond, errors[end:])
            panel = Panel(self._order[start:end], errors[start:end], wanted, within, diagonal**2)
            with _threads_for_steps_on(wanted[0]):
                ranks[start:end] = round_panel(panel)
        return ranks[self._restore].T.contiguous()


def _by_blocks(squares: Tensor) -> Tensor:
    """Return an order that keeps each block whole, and has its first column rounded first."""
    blocks = pad(squares, (0, -len(squares) % _PANEL)).view(-1, _PANEL).sum(1).argsort(stable=True)
    return (blocks[:, None] * _PANEL + torch.arange(_PANEL).flip(0).to(blocks)).flatten()


def _rotated(hessian: Tensor) -> Tensor:
    """The columns that fill up the last block have no inputs, and so cost next to nothing."""
    size, filling = len(hessian), -len(hessian) % _PANEL
    rotated = pad(hessian, (0, filling, 0, filling))
    rotated.diagonal()[size:] = hessian.diagonal().min() / 10
    rotation = trellis.rotate(torch.eye(_PANEL).to(hessian))
    for rows in rotated.split(_PANEL):
        rows.copy_((rotation.T @ rows).view(-1, _PANEL).mm(rotation).view_as(rows))
    return rotated


def _factored(symmetric: Tensor) -> Tensor:
    """Return the Cholesky factor in the memory of `symmetric`: these are the largest tensors."""
    by_columns = symmetric.T  # LAPACK's order
    return torch.linalg.cholesky(by_columns, out=by_columns)


@contextlib.contextmanager
def _threads_for_steps_on(column: Tensor) -> Iterator[None]:
    """Threads gain nothing in short steps, and on a busy machine wait for each other at each."""
    if not column.is_cpu or len(column) > _SHORT_COLUMN:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
