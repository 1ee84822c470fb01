"""Telling NF4 from FP4 for the calls that are handed a table of codes, and no name.

Reading a table waits for its device, so each is read once. An address alone does not identify a
table, because another may lie there later. So only tables whose tensors have been seen are read.
"""

import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nybble.internals.pytorch import is_traced, version_of

_by_address: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_readings = WeakIdKeyDictionary()  # for each table, its version and its name


def note(tensor: Tensor) -> None:
    """Remember whose memory this is, if it may be a table."""
    if tensor.shape == (16,) and not is_traced() and not tensor.is_meta:
        _by_address[tensor.data_ptr()] = tensor


def quant_type_of(view: Tensor) -> str | None:
    """Return the name of the table whose memory `view` shows, or None if it cannot be read now."""
    table = None if is_traced() else _by_address.get(view.data_ptr())
    if table is None or table.data_ptr() != view.data_ptr():
        return None
    version, name = _readings.get(table, (None, None))
    if name is None or version != version_of(table):
        if table.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        name = "nf4" if table[0] < 0 else "fp4"
        _readings[table] = version_of(table), name
    return name
