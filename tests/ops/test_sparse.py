import pytest
import torch

import nybble.functional as F

from support.numerics import ROUNDING_ERROR, relative_error


def sparse_and_dense(device):
    """Shuffled entries, with a full row and an empty one."""
    dense = (torch.randn(20, 90) * (torch.rand(20, 90) < 0.1)).half()
    dense[3], dense[19] = torch.randn(90), 0
    places = dense.nonzero()
    rows, columns = places[torch.randperm(len(places))].T
    parts = (part.to(device) for part in (rows.int(), columns.int(), dense[rows, columns]))
    return F.COOSparseTensor(20, 90, len(rows), *parts), dense.double()


def test_conversions(layer_device):
    coo, dense = sparse_and_dense(layer_device)
    csr, csc = F.coo2csr(coo), F.coo2csc(coo)
    for pointers, indices, values, expected in [
        (csr.rowptr, csr.colidx, csr.values, dense),
        (csc.colptr, csc.rowidx, csc.values, dense.T),
    ]:
        rebuilt = torch.zeros_like(expected)
        rebuilt[torch.repeat_interleave(pointers.cpu().diff()), indices.cpu()] = (
            values.cpu().double()
        )
        assert torch.equal(rebuilt, expected)


def test_the_product_overwrites(device):
    (coo, dense), b = sparse_and_dense(device), torch.randn(33, 90).half().to(device).T
    out = torch.ones(20, 33, device=device)
    assert (
        relative_error(F.spmm_coo(coo, b), dense @ b.cpu().double()) < ROUNDING_ERROR[torch.float16]
    )
    assert F.spmm_coo(coo, b, out) is out
    assert relative_error(out, dense @ b.cpu().double()) < 1e-6


def test_the_very_sparse_product_adds(device):
    (coo, dense), stats = sparse_and_dense(device), torch.rand(33)
    b = torch.randint(-128, 128, (90, 33), dtype=torch.int8)
    expected = dense @ b.double() * stats / 127
    result = F.spmm_coo_very_sparse(coo, b.to(device), stats.to(device))
    assert result.dtype == torch.float16
    F.spmm_coo_very_sparse(coo, (b * stats / 127).to(device), out=result)
    assert relative_error(result, 2 * expected) < ROUNDING_ERROR[torch.float16]


@pytest.mark.parametrize("nnz", [0, 3])
def test_zeros(device, nnz):
    result = F.spmm_coo(F.coo_zeros(4, 5, nnz, device), torch.ones(5, 2, device=device))
    assert result.tolist() == [[0, 0]] * 4


def test_mistakes_are_named(layer_device):
    (coo, _), b = sparse_and_dense(layer_device), torch.ones(90, 2, device=layer_device)
    with pytest.raises(ValueError, match=r"20 x 90 by B of shape \(2, 90\)"):
        F.spmm_coo(coo, b.T)
    with pytest.raises(ValueError, match=r"out must have shape \(20, 2\)"):
        F.spmm_coo(coo, b, b)
    with pytest.raises(TypeError, match=r"rowidx must be torch\.int32"):
        F.COOSparseTensor(20, 90, coo.nnz, coo.rowidx.long(), coo.colidx, coo.values)
    with pytest.raises(ValueError, match="rowptr has"):
        F.CSRSparseTensor(20, 90, coo.nnz, coo.rowidx, coo.colidx, coo.values)
    coo.colidx[0] = 90
    with pytest.raises(IndexError, match="colidx holds 90"):
        F.spmm_coo_very_sparse(coo, b)
