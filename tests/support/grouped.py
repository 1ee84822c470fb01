"""Random weights in each variant of the grouped format, and their values by plain arithmetic."""

import numpy as np
import torch

from nybble.formats.groups import E2M1
from nybble.formats.weight import FORMATS, PackedWeight
from nybble.formats.weights.grouped import grouped

SIGNS = 0x9E3779B97F4A7C15
# bits, group size, dtype of the scales, and what else it has
VARIANTS = {
    "gptq": (4, 128, torch.float16, "zero_points"),
    "int4": (4, 64, torch.float32, "zero_points"),
    "int4-groups-of-32": (4, 32, torch.float32, "zero_points"),
    "int4-rows": (4, 0, torch.bfloat16, "centered"),
    "gptq-8": (8, 128, torch.float16, "zero_points"),
    "q8_0": (8, 32, torch.float16, "centered"),
    "q4_0": (4, 32, torch.float16, "centered"),
    "gptq-reordered": (4, 32, torch.float16, "zero_points order"),
    "int8-rows": (8, 0, torch.bfloat16, "centered"),
    "int8-short-group": (8, 96, torch.float32, "zero_points"),
    "int4-groups-of-16": (4, 16, torch.float16, "centered"),
    "fp8-blocks": (8, 128, torch.float32, "float"),
    "mxfp4": (4, 32, torch.uint8, "float"),
    "nvfp4": (4, 16, torch.float8_e4m3fn, "float divisors"),
    "q4_1": (4, 32, torch.float16, "offsets"),
    "q5_0": (5, 32, torch.float16, "centered"),
    "q4_k": (4, 32, torch.int8, "offsets outer"),
    "q5_k": (5, 32, torch.int8, "offsets outer"),
    "q6_k": (6, 16, torch.int8, "centered outer"),
    **{f"trellis{bits}": (bits, 64, torch.float8_e4m3fn, "trellis") for bits in range(2, 7)},
}


def _packed(fields, bits):
    planes = fields.numpy()[..., None] >> np.arange(bits) & 1
    return torch.from_numpy(np.packbits(planes.reshape(len(fields), -1), 1, bitorder="little"))


def _factors(dtype, *shape):
    """Return what is stored, and its float32 values."""
    if dtype == torch.uint8:
        stored = torch.randint(118, 128, shape, dtype=dtype)
        return stored, 2.0 ** (stored.float() - 127)
    spread = {torch.int8: 20, torch.float8_e4m3fn: 2}.get(dtype, 0.02)
    stored = (torch.randn(shape) * spread).to(dtype)
    return stored, stored.float()


def _random_trellis(bits, rows, columns):
    """This follows docs/formats.md, and so pins the stored layout."""
    blocks = -(-columns // 64)
    planes = torch.randint(2, (rows, bits, blocks, 64))
    path = torch.cat([torch.zeros(rows, blocks, 2).long(), planes[:, 0]], dim=2)
    ranks = 2 * (path[..., 2:] ^ path[..., :-2]) + path[..., 1:-1]
    ranks += sum(planes[:, plane] * 2 ** (plane + 1) for plane in range(1, bits))
    odd = 2 * ranks + 1 - 2 ** (bits + 1)
    parities = [[((i & j).bit_count() + (SIGNS >> j)) % 2 for j in range(64)] for i in range(64)]
    sums = (odd * (odd.abs() + 2 ** (bits + 1))) @ (1 - torch.tensor(parities) * 2)
    scales = (torch.rand(rows, blocks) * 200).to(torch.float8_e4m3fn)
    divisors = (torch.rand(rows, 1) + 1) * 4 ** (bits + 6)
    values = (sums.float() * (scales.float() / divisors)[..., None]).flatten(1)[:, :columns]
    tensors = _packed(planes.flatten(1), 1), scales.view(torch.uint8), divisors
    return PackedWeight(FORMATS[f"trellis{bits}"](), values.shape, torch.float32, tensors), values


def random_weight(variant, rows, columns, device="cpu"):
    """Return the weight, and its float32 values."""
    bits, size, dtype, has = VARIANTS[variant]
    if has == "trellis":
        weight, values = _random_trellis(bits, rows, columns)
        return weight.map(lambda tensor: tensor.to(device)), values.to(device)
    has, group = has.split(), torch.arange(columns) // (size or columns)
    codes, shape = torch.randint(1 << bits, (rows, columns)), (rows, int(group[-1]) + 1)
    zero, values, tensors = (1 << bits - 1) * ("centered" in has), codes.float(), {}
    if "float" in has and bits == 8:
        codes[codes % 128 == 127] = 1  # NaN
        values = codes.byte().view(torch.float8_e4m3fn).float()
    elif "float" in has:
        values = torch.tensor(E2M1)[codes]
    if "zero_points" in has:
        tensors["zero_points"] = torch.randint(1 << bits, shape, dtype=torch.uint8)
    values = values - (tensors["zero_points"][:, group] if "zero_points" in has else zero)

    def factors(name):
        tensors[name], each = _factors(dtype, *shape)
        if "outer" not in has:
            return each[:, group]
        tensors[f"outer_{name}"], outer = _factors(torch.float16, rows, columns // 256)
        return each[:, group] * outer[:, torch.arange(columns) // 256]

    scales = factors("scales")
    if "divisors" in has:
        tensors["divisors"] = torch.rand(rows, 1) * 50 + 5
        scales = scales / tensors["divisors"]
    values = values * scales + factors("offsets") if "offsets" in has else values * scales
    if "order" in has:
        tensors["order"] = torch.randperm(columns, dtype=torch.int32)[None]
        values = values[:, tensors["order"][0].argsort()]
    tensors["codes"] = _packed(codes, 8 if bits == 8 else 4)
    tensors["high_bits"] = _packed(codes >> 4, bits - 4) if bits % 4 else None
    weight = grouped((rows, columns), bits, size, "float" in has, zero, **tensors)
    return weight.map(lambda tensor: tensor.to(device)), values.to(device)
