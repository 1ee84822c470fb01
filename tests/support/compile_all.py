"""Compile each shipped Triton kernel and tile shape for one GPU, and print how many there were.

With --brief, a kernel that has no tile shapes is compiled in only one of its variants.
"""

import itertools
import re
import subprocess
import sys
import tempfile

import torch
import triton

from nybble.backends.batch import LIVE_CONTROLS, Batch, Coefficients
from nybble.backends.gpu.blockwise import centered
from nybble.backends.gpu.blockwise import codec as blockwise
from nybble.backends.gpu.decoder import attention, between
from nybble.backends.gpu.experts.product import grouped_linear
from nybble.backends.gpu.experts.routing import add_experts, route
from nybble.backends.gpu.four_bit import batches, cuda, fp8, padding, readers, warpgroups
from nybble.backends.gpu.four_bit import codec as four_bit
from nybble.backends.gpu.four_bit import product as four_bit_matmul
from nybble.backends.gpu.four_bit import tiles as four_bit_tiles
from nybble.backends.gpu.groups import product as groups
from nybble.backends.gpu.int8 import product as int8
from nybble.backends.gpu.int8 import tiles as int8_tiles
from nybble.backends.gpu.int8.padding import padded_rows
from nybble.backends.gpu.optimizer import step as optimizer
from nybble.backends.gpu.runtime.shares import add_shares
from nybble.backends.gpu.training import adapters, eight_bit, loss
from nybble.backends.gpu.training import between as training
from nybble.backends.plan import Plan
from nybble.formats.scales import Scales
from nybble.formats.state.codecs import CODECS
from nybble.formats.state.rules import RULES
from nybble.formats.weight import PackedWeight
from nybble.formats.weights.four_bit import FP4, NF4

from support.grouped import random_weight
from support.offline import GPUS, compiling_for
from support.plans import plan_of

PIPELINED = "narrow_matmul", "wide_matmul", "matmul", "grouped_matmul", "_attend_to_share"
PIPELINED += "narrow_groups", "experts_in_groups"
SHAPE = (4096, 4096)
COUNT = 4096 * 4096


def variants(cases):
    return cases[:1] if "--brief" in sys.argv else cases


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


PACKED, CODES, CODE = (
    empty(COUNT // 2, dtype=torch.uint8),
    empty(COUNT, dtype=torch.uint8),
    empty(256),
)
PLAIN = Scales(empty(COUNT // 64), 64)
NESTED = Scales(empty(COUNT // 64, dtype=torch.uint8), 64, empty(1024), CODE, empty(1), 256)


def build(planner, *args):
    plan_of(planner, *args, device=torch.device("meta"))


def packed(cls, scales, shape=SHAPE):
    tensors = PACKED, *(tensor for tensor in scales.tensors() if tensor is not None)
    return PackedWeight(cls(64, scales.nested_blocksize), shape, torch.float32, tensors)


def launch_blocks():
    for dtype, cls, scales, noise in variants(
        [
            (torch.bfloat16, NF4, NESTED, None),
            (torch.float16, FP4, PLAIN, empty(1024)),
            (torch.float32, NF4, PLAIN, None),
        ]
    ):
        values = empty(COUNT, dtype=dtype)
        build(four_bit.quantize_4bit, values, cls.name, 64, PACKED, PLAIN.absmax)
        build(four_bit.dequantize_4bit, packed(cls, scales), dtype, values)
        build(padding.dequantize_padded, packed(cls, scales, (4095, 4093)), values.view(SHAPE))
        build(padded_rows, empty(4095, 4093, dtype=dtype))
        build(blockwise.quantize_blockwise, values, CODE, 64, noise, CODES, PLAIN.absmax)
        build(blockwise.dequantize_blockwise, CODES, scales, CODE, dtype, values)
    for count in variants([COUNT, 1]):
        build(
            centered.fused_centered,
            empty(count),
            CODE,
            256,
            empty(256),
            CODES,
            PLAIN.absmax,
            empty(),
        )


def launch_products(target):
    build(add_shares, empty(2, COUNT), empty(COUNT, dtype=torch.float16))
    for dtype, scales, splits in [
        (torch.bfloat16, NESTED, 2),
        (torch.float16, PLAIN, 1),
        (torch.float32, NESTED, 1),
    ]:
        for tile in four_bit_tiles.tiles_for(target, dtype).values():
            x = empty(tile.batch, 4096, dtype=dtype)
            build(four_bit_matmul.fused_matmul, tile, splits, x, packed(NF4, scales), x[0], x)


def launch_int8(target):
    weight, scales = empty(*SHAPE, dtype=torch.int8), empty(4096)
    build(padded_rows, empty(4095, 4093, dtype=torch.int8))
    for dtype, splits in [(torch.bfloat16, 2), (torch.float32, 1)]:
        for tile in int8_tiles.candidates(target, dtype):
            x = empty(tile.batch, 4096, dtype=dtype)
            own = min(splits, int8_tiles.splits_for(target, tile, 1, 1, 4096))
            for threshold in (0.0, 6.0) if tile == int8_tiles.STREAMED else (6.0,):
                build(int8.tiled_linear, tile, own, x, weight, scales, x[0], threshold, x)
    for tile in int8_tiles.candidates(target, torch.int8):
        build(
            int8.tiled_matmul, tile, 1, weight[None], weight[None], empty(*SHAPE, dtype=torch.int32)
        )


def launch_optimizers():
    for rule, storage, slots, dtype, extras in variants(
        [
            ("adam", "blockwise", 2, torch.bfloat16, (False, [1])),
            ("adam", "four_bit", 2, torch.bfloat16, (False, [1])),
            ("rmsprop", "per_tensor", 3, torch.float16, (True, [])),
            ("lion", "float", 1, torch.float32, (False, [])),
        ]
    ):
        values = [empty(COUNT, dtype=dtype)]
        states = [values if slot < slots else [] for slot in range(3)]
        batch = Batch(RULES[rule], CODECS[storage], values, values, states, states, *extras)
        controls = {"per_tensor": empty(5, 1), "four_bit": empty(LIVE_CONTROLS, 1)}.get(storage)
        optimizer.optimizer_step(Plan("", torch.device("meta")), batch, Coefficients(0.1), controls)
    optimizer.optimizer_measure(
        Plan("", torch.device("meta")), batch, Coefficients(0.1), None, empty(6, 1)
    )


def launch_decoder():
    for dtype, size, weight in [(torch.bfloat16, 128, None), (torch.float16, 256, empty(256))]:
        x, queries = empty(1, 4096, dtype=dtype), empty(1, 1, 32, size, dtype=dtype)
        keys, lengths = empty(1, 8, 4096, size, dtype=dtype), empty(1, dtype=torch.int32)
        build(between.add_and_norm, x, x[0], 1.0, x, x[0], 1e-6, 0.0, x, x)
        build(between.gated, x, x, "silu", x)
        scales = None if weight is None else empty(1, 8, 4096, 2)
        keys = keys if weight is None else keys.to(torch.int8)
        cache, norms = (keys, keys, scales, lengths), (weight, weight, 1e-6, 1.0)
        build(between.rotate_and_store, *[queries] * 3, *cache, empty(4096, 2, 48), *norms, queries)
        rivals = (0.0, None) if weight is None else (50.0, empty(queries.shape[2]))
        turning, heads = (empty(4096, 2, 48), *norms), queries.new_empty(1, 1, 48, size)
        build(attention.store_and_attend, heads, *cache, *turning, 0.1, 0, *rivals, queries)


def launch_training(kernels):
    def launch(tokens):
        x, wide = empty(tokens, 4096, dtype=torch.bfloat16), empty(tokens, 4096)
        heads, angles = x.view(1, tokens, 32, 128), empty(1, tokens, 128)
        scores, targets = x.new_empty(tokens, 128256), empty(tokens, dtype=torch.int64)
        first = len(kernels)
        build(training.rms_norm, wide, x[0], 1e-6, 0.0, x.dtype, x)
        build(training.rms_norm_backward, wide, x[0], 1e-6, 0.0, x, wide, x)
        build(training.gated_backward, x, "silu", x, x, x)
        build(training.rotate, heads, 32, angles, angles, heads, heads, heads)
        build(training.rotate_backward, heads, heads, heads, angles, angles, heads)
        build(loss.cross_entropy, scores, targets, -100, 0.5, 30.0, empty(1), empty(tokens))
        build(eight_bit.fp8_linear, x, CODES.view(SHAPE), wide[0], True, x)
        return [kernel.hash for kernel in kernels[first:]]

    assert launch(2048) == launch(777) == launch(1), "a new length must not compile anything"
    for to_fp8 in variants([True, False]):
        outs = empty(*SHAPE, dtype=torch.int8), empty(4096)
        build(eight_bit.recode_4bit, (packed(NF4, NESTED),) * 2, to_fp8, to_fp8, *outs)
    build(four_bit.dequantize_joined, (packed(NF4, NESTED),) * 3, empty(1, dtype=torch.float16))
    x, low = empty(512, 4096, dtype=torch.bfloat16), empty(512, 128, dtype=torch.bfloat16)
    for rank, mask, backward in variants([(16, None, False), (64, x.bool(), True)]):
        pairs = (empty(rank, 4096),) * 2, (empty(2048, rank),) * 2
        lists = *pairs, (mask, None), (0, 2048), (2.0, 2.0)
        build(adapters.add_adapters, x, x, *lists, backward, low)
        build(adapters.adapter_gradients, x, low, x, low, *lists, *pairs[0], *pairs[1])


def launch_experts():
    x, shares = empty(1, 2048, dtype=torch.float16), empty(1, 8)
    build(route, x, x.expand(128, -1), x[0], 8, True, shares.long(), shares)
    build(add_experts, x.expand(1, 8, -1), shares, x)
    stack = packed(NF4, NESTED, (16, 1024, 1088))  # the CUDA kernel does not take these rows
    for tokens, transpose in [(1, True), (1, False), (16, True), (256, False), (2048, True)]:
        x, choices = (
            empty(tokens, 2, 1024, dtype=torch.float16),
            empty(tokens, 2, dtype=torch.int64),
        )
        build(grouped_linear, x, stack, empty(16, 1024), choices, transpose, x)


def launch_groups(names=("q5_k", "gptq", "fp8-blocks", "q6_k", "trellis3")):
    for name in variants(names):
        columns = 2048 if name.endswith("_k") else 2176  # which the CUDA kernel leaves to Triton
        weight = random_weight(name, 64, columns)[0].map(lambda tensor: tensor.to("meta"))
        stack, x = weight._replace(shape=(2, 32, columns)), empty(1, columns, dtype=torch.float16)
        build(groups.matmul_groups, x, weight, None, True, x[:, :64])
        if name in (names[0], names[-1]):
            build(groups.dequantize_groups, weight, x.dtype, x)
            inputs, choices = x.expand(64, 1, -1), empty(64, 1, dtype=torch.int64)
            build(groups.grouped_linear, inputs, stack, None, choices, True, inputs[..., :32])


def constants_of(kernel):
    return [value for value in kernel.src.constants.values() if type(value) is int]


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: (\d+)", kernel.asm["amdgcn"])[1])
    return stack_bytes(kernel.asm["cubin"])


def stack_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        return max(
            map(int, re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True)))
        )


def cuda_faults(target):
    """The tallest tiles need the most registers. Other readers get two of those."""
    dtype = torch.bfloat16 if target.capability >= 80 else torch.float16
    fused = {"PARTS": 2, "ACTIVATION": 1, "NORM": dtype == torch.bfloat16}
    names = "q4_k", "q6_k", "nvfp4", "trellis4", "trellis6"
    others = [random_weight(name, 1, 4096)[0] for name in names]
    for index, weight in enumerate(variants([packed(NF4, NESTED), *others])):
        for is_single in (False, True):
            reader = readers.reader_of(weight, is_single)
            tallest = {tile[1:]: tile for tile in cuda.tiles_for(target, reader.tallest)}
            tiles = [tile for tile in tallest.values() if tile.is_single == is_single]
            for tile in tiles[-1:] if index else tiles:
                macros = reader.macros | {"COLUMNS": 4096}
                macros |= fused if tile.batch_tiles == 1 else {"PARTS": 3}
                code = cuda.compile_tile(target, tile, dtype, reader.headers, **macros)
                if (spilled := stack_bytes(code)) > (8 if index else 0):  # next to nothing
                    yield f"CUDA {tile} with {reader.headers}: spills {spilled}"
        if target.is_hopper:
            reader, tile = readers.decoder_of(weight), warpgroups.Tile(64 if index else 128)
            macros = reader.macros | {"COLUMNS": 4096}
            code = warpgroups.compile_tile(target, tile, dtype, reader.headers, **macros)
            if spilled := stack_bytes(code):
                yield f"CUDA {tile} with {reader.headers}: spills {spilled}"
    macros = {"NESTED": 1, "COLUMNS": 4096, "PARTS": 3}
    name = fp8.NAME
    if not target.is_hopper:
        name, widest = batches.NAME, batches.most_inputs(target) // 8
        macros = {"BATCH_TILES": widest, "SPLITS": 1, "COLUMNS": 4096, "BLOCK_SHIFT": 6}
    if spilled := stack_bytes(cuda.compile_kernel(name, target, dtype, macros, "hopper.cuh")):
        yield f"CUDA {name}: spills {spilled}"


def main(gpu):
    with compiling_for(gpu) as kernels:
        launch_blocks()
        launch_optimizers()
        launch_decoder()
        launch_training(kernels)
        launch_experts()
        launch_groups()
        launch_products(GPUS[gpu][1])
        launch_int8(GPUS[gpu][1])
    target = GPUS[gpu][1]
    faults = list(cuda_faults(target)) if target.has_ptx else []
    for kernel in kernels:
        # On Hopper two kernels are given few registers on purpose, and were measured that way.
        spilled = (
            0 if (getattr(kernel.metadata, "maxnreg", 0) or 255) < 255 else spilled_bytes(kernel)
        )
        if spilled or kernel.metadata.shared > target.shared_bytes:
            name = f"{kernel.name} {constants_of(kernel)}"
            faults.append(f"{name}: spills {spilled}, shares {kernel.metadata.shared}")
    assert not faults, "\n".join(faults)
    for kernel in kernels:
        if kernel.name in PIPELINED and target.capability >= 80 and kernel.metadata.num_stages > 1:
            assert re.search(r"cp\.async\.(cg|bulk)", kernel.asm["ptx"]), kernel.name
        if kernel.name in ("wide_matmul", "overlapped_matmul") and gpu == "sm_90":
            # A product that is left running over the loop's end gives occasional wrong results.
            assert set(re.findall(r"wgmma\.wait_group\S* (\d+)", kernel.asm["ptx"])) == {"0"}
        if kernel.name == "streamed_matmul":
            # One thread hands a slot back, so all warps must have met since their products ended.
            steps = re.findall(r"wgmma\.wait_group|bar\.sync|arrive\.shared", kernel.asm["ptx"])
            before = {first for first, then in itertools.pairwise(steps) if "arrive" in then}
            assert before == {"bar.sync"}, before
    print(len(kernels))


if __name__ == "__main__":
    main(sys.argv[1])
