"""What a damaged or crafted checkpoint can hold in place of each of its entries."""

import functools
import warnings

import torch

# A file of a few bytes can hold a view of this size, which no machine has room to copy.
VAST = 2**45
_DTYPES = [
    *(torch.uint8, torch.int8, torch.int64, torch.bool, torch.complex64),
    *(torch.float8_e4m3fn, torch.float16, torch.float32, torch.float64),
]


def _nested(depth, width):
    """Pickle stores a shared item once, so this is small in a file however it prints."""
    return functools.reduce(lambda inner, _: [inner] * width, range(depth), 0)


NUMBERS = {
    **{repr(item): item for item in (0, -1, 1, 63, 128, 2**31, 2**63, 0.5, 1e308, True)},
    **{repr(item): item for item in (float("nan"), float("inf"), None, "", "nf5", [], {})},
    "a number of 400 digits": 10**400,
    "a long text": "x" * 10**5,
    "a long list": [1] * 10**5,
    "a long list of large sizes": [2**62] * 10**5,
    "sizes that overflow": [2**62, 2**62],
    "sizes that overflow to nothing": [2**62, 2**62, 0],
    "negative sizes": [-40, -96],
    "fractional sizes": [40.0, 96.0],
    "the same count in one size": [3840],
}
OBJECTS = {
    **NUMBERS,
    "a number of 5000 digits": 10**5000,
    "a deep list": _nested(5000, 1),
    "a list that prints for ever": _nested(40, 2),
    "two numbers in a tensor": torch.ones(2),
    "a vast tensor": torch.ones(()).expand(VAST),
    "a meta number": torch.ones((), device="meta"),
}


def variants_of(value):
    """Return what might stand for `value`, by description."""
    if not isinstance(value, torch.Tensor):
        return OBJECTS
    flat = value.reshape(-1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # these kinds are new or old
        exotic = {
            "sparse": value.to_sparse(),
            "nested": torch.nested.nested_tensor([flat, flat[:1]]),
            "quantized": torch.quantize_per_tensor(value.float(), 1.0, 0, torch.quint8),
        }
    return {
        **OBJECTS,
        **exotic,
        "truncated": flat[:-1],
        "empty": flat[:0],
        "doubled": flat.repeat(2),
        "one number": flat[0],
        "flat": flat,
        "a column": flat[:, None],
        "reversed dimensions": value.permute(list(reversed(range(value.dim())))),
        "strided": torch.stack([value, value], dim=-1)[..., 0],
        "one number throughout": flat[0].expand(value.shape),
        "meta": value.to("meta"),
        "a parameter": torch.nn.Parameter(value.clone(), value.is_floating_point()),
        "all bits set": torch.full_like(flat.view(torch.uint8), 255)
        .view(value.dtype)
        .view(value.shape),
        "raw bits": torch.zeros(value.shape, dtype=torch.uint8).view(torch.bits8),
        **{f"as {dtype}": value.to(dtype) for dtype in _DTYPES},
        **{f"vast {dtype}": torch.ones((), dtype=dtype).expand(VAST) for dtype in _DTYPES},
        "vast rows": flat[0].expand(VAST, *value.shape[1:]),
    }


def damaged(saved, path=()):
    """Yield a description and a shallow copy of `saved`, for each way to damage one entry."""
    is_dict = isinstance(saved, dict)
    for key, value in saved.items() if is_dict else enumerate(saved):

        def holding(item, key=key):
            return saved | {key: item} if is_dict else [*saved[:key], item, *saved[key + 1 :]]

        for name, item in variants_of(value).items():
            yield f"{(*path, key)}: {name}", holding(item)
        if is_dict:
            rest = {name: item for name, item in saved.items() if name != key}
            yield f"{(*path, key)}: missing", rest
            yield f"{(*path, key)}: under a long key", rest | {f"{key}{'x' * 10**5}": value}
        if isinstance(value, dict | list | tuple):
            for name, item in damaged(value, (*path, key)):
                yield name, holding(item)
