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

from nybble.formats.grid import Grid, as_divisor

# What is added to each entry of H's diagonal: a share of that entry, and one of the diagonal's
# mean. It ties the result to the original weight, without which a few thousand tokens would be
# overfitted; refitting needs the most. Chosen on SmolLM2-135M-Instruct.
_OWN_SHARE = 0.1
_ROUNDING_SHARE = 0.03
_REFITTING_SHARE = 1.0
_PANEL = 64  # columns whose errors are passed on in one product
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

    def __init__(self, inputs: Tensor, refits: bool = False) -> None:
        self._order = torch.linalg.vector_norm(inputs, dim=0).argsort(stable=True)
        self._restore = self._order.argsort()
        hessian = gram(inputs)[self._order[:, None], self._order]
        if refits:
            ridge = damping_of(hessian.diagonal(), _REFITTING_SHARE)
            self._ridge, self._ridge_factor = (
                ridge[self._restore],
                _factored(hessian.clone(), ridge),
            )
        self._factor = _factored(hessian, damping_of(hessian.diagonal()))

    def importance(self) -> Tensor:
        """Return what an error in each column costs, once later columns have made up for it."""
        return self._factor.diagonal().square()[self._restore]

    def refit(self, weight: Tensor, correlation: Tensor) -> Tensor:
        """Return the weight near `weight` that best maps the inputs X to outputs Y, given Y'X."""
        right = torch.addcmul(correlation, weight, self._ridge).T[self._order]
        # `cholesky_solve` would copy the factor.
        right = torch.linalg.solve_triangular(self._ridge_factor, right, upper=False)
        right = torch.linalg.solve_triangular(self._ridge_factor.T, right, upper=True)
        return right[self._restore].T

    def round(self, matrix: Tensor, grid: Grid) -> Tensor:
        """Return the uint8 ranks for `matrix` on `grid`."""
        # Transposed, so that each step works on contiguous memory.
        # A column of `errors` holds its weights until it is done.
        errors = grid.shifted(matrix, slice(None)).T[self._order].contiguous()
        scales = torch.cat([grid.scales_of(rows) for rows in grid.pieces()])
        scales = scales.T[self._order].contiguous()
        ranks = torch.empty_like(errors, dtype=torch.uint8)
        for end in range(len(errors), 0, -_PANEL):
            start = max(0, end - _PANEL)
            feedback = self._factor[start:, start:end].T / self._factor.diagonal()[start:end, None]
            within, beyond = feedback.split([end - start, len(errors) - end], dim=1)
            panel, panel_scales = errors[start:end], scales[start:end]
            wanted = torch.addmm(panel, beyond, errors[end:])
            with _threads_for_steps_on(wanted[0]):
                ranks[start:end] = _round_panel(panel, wanted, within, panel_scales, grid)
        return ranks[self._restore].T.contiguous()


def _factored(symmetric: Tensor, damping: Tensor) -> Tensor:
    """Return the Cholesky factor in the memory of `symmetric`: these are the largest tensors."""
    symmetric.diagonal().add_(damping)
    by_columns = symmetric.T  # LAPACK's order
    return torch.linalg.cholesky(by_columns, out=by_columns)


def _round_panel(
    panel: Tensor, wanted: Tensor, feedback: Tensor, scales: Tensor, grid: Grid
) -> Tensor:
    """Return the ranks of the columns of `panel`, and leave their errors in it."""
    divisors, ranks = as_divisor(scales), []
    for column in reversed(range(len(panel))):
        done = slice(column + 1, None)
        value = torch.addmv(wanted[column], panel[done].T, feedback[column, done])
        ranks.append(grid.nearest(value.div_(divisors[column])))
        panel[column].addcmul_(grid.levels.take(ranks[-1]), scales[column], value=-1)
    return torch.stack(ranks[::-1])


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
