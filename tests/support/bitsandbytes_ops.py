"""Calls of every op in `torch.ops.bitsandbytes`, whichever library has defined them."""

import torch

import nybble.functional as F


def schemas():
    found = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in found if schema.name.startswith("bitsandbytes::"))


def calls(device):
    """Return pairs of an op's name and its arguments. No tensor is in two of them."""
    torch.manual_seed(0)
    half = torch.float16
    x, weight, bias = (
        torch.randn(3, 256).half(),
        torch.randn(96, 256).half(),
        torch.randn(96).half(),
    )
    x[1, 5] = 9
    table, unsigned = F.create_dynamic_map(), F.create_dynamic_map(signed=False)
    codes, state = F.quantize_blockwise(weight, blocksize=256)
    blockwise = codes, state.absmax, table, 256, half
    CA, SCA, columns = F.int8_vectorwise_quant(x, 6.0)
    CB, SCB, _ = F.int8_vectorwise_quant(weight)
    product = F.int8_linear_matmul(CA, CB)
    found = [
        ("quantize_blockwise", (weight, table, 256)),
        ("dequantize_blockwise", blockwise),
        ("dequantize_blockwise.out", (*blockwise, torch.zeros_like(weight))),
        ("int8_vectorwise_quant", (x,)),
        ("int8_vectorwise_quant", (x, 6.0)),
        ("int8_double_quant", (x, 6.0)),
        ("int8_vectorwise_dequant", (CB, SCB)),
        ("int8_linear_matmul", (CA, CB)),
        ("int8_linear_matmul.out", (CA, CB, torch.zeros_like(product))),
        ("int8_mm_dequant", (product, SCA, SCB)),
        ("int8_mm_dequant", (product, SCA, SCB, torch.float32, bias)),
        ("int8_scaled_mm", (CA, CB, SCA, SCB, bias)),
        ("int8_mixed_scaled_mm", (x, CA, CB, SCA, SCB)),
        ("int8_mixed_scaled_mm", (x, CA, CB, SCA, SCB, columns, bias)),
    ]
    for kind, storage in (("nf4", torch.uint8), ("fp4", torch.int8)):
        packed, state = F.quantize_4bit(weight, quant_type=kind, quant_storage=storage)
        decode = packed, state.absmax, 64, kind, [96, 256], half
        gemv = x[:1], packed, [96, 256], state.absmax, state.code, 64
        found += [
            ("quantize_4bit", (weight, 64, kind, storage)),
            ("dequantize_4bit", decode),
            ("dequantize_4bit.out", (*decode, torch.zeros_like(weight))),
            ("gemv_4bit", gemv),
            ("gemv_4bit.out", (*gemv, x.new_zeros(1, 96))),
            ("gemm_4bit", (x, packed, [96, 256], state.absmax, 64, kind, bias)),
        ]
    packed, state = F.quantize_nf4(weight, compress_statistics=True)
    nesting = state.absmax, state.state2.code, state.offset
    found += [("gemm_4bit", (x, packed, [96, 256], state.state2.absmax, 64, "nf4", None, *nesting))]

    grad, param, mean, square = torch.randn(4, 512).unbind()
    settings = 0.9, 0.99, 0.0, 0.0, 1e-8
    adam = "adam", grad, param, mean, square.abs(), None, 0.0, 0.0, *settings, 0.1, 3, 0.1, 0.5
    lars = "lars", grad, param, mean, None, torch.zeros(1), 0.1, 5.0, *settings, 0.0, 3, 0.5, 1.0
    first, first_state = F.quantize_blockwise(mean, table, blocksize=256)
    second, second_state = F.quantize_blockwise(square.abs() + 0.1, unsigned, blocksize=256)
    maps = table, unsigned, first_state.absmax, second_state.absmax
    adam8 = "adam", grad, param, first, second, *settings, 3, 0.1, *maps, 0.1, 0.5
    found += [
        ("optimizer_update_32bit", adam),
        ("optimizer_update_32bit", lars),
        ("optimizer_update_8bit_blockwise", adam8),
    ]
    return [
        (name, tuple(x.to(device, copy=True) if torch.is_tensor(x) else x for x in args))
        for name, args in found
    ]


def op_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.bitsandbytes, packet), overload or "default")


def results(name, args):
    """Return what the op returns, or else the tensors that it may have written."""
    result = op_named(name)(*args)
    if result is None:
        return [x for x in args if torch.is_tensor(x)]
    return list(result) if isinstance(result, tuple) else [result]


if __name__ == "__main__":
    import sys

    import bitsandbytes

    assert not bitsandbytes.nn.__name__.startswith("nybble")
    torch.compiler.set_stance("force_eager")
    answers = []
    for name, args in calls("cpu"):
        try:
            answers.append(results(name, args))
        except NotImplementedError:
            answers.append(None)
    torch.save((schemas(), answers), sys.argv[1])
