// The untransposed 4-bit product of a small batch, which is the gradient of a layer's input. It is
// a weighted sum of stored rows, so a few rows at a time are decoded and added to the outputs.
#pragma once

#include "cpu/blocks.h"
#include "cpu/four_bit_product.h"

namespace nybble::rows {

// A tile is kWidth outputs, for up to kBatch rows of x.
constexpr int kWidth = std::max(4 * kLanes, kDecodeRun), kVectors = kWidth / kLanes;
constexpr int kBatch = std::max(kRegisters / 2 / kVectors, 1), kRows = 16;

// Decodes a tile's part of a stored row. Output `j` of the tile is then at `place_of(j)`.
#ifdef NYBBLE_ISA_AVX512
struct Decoder : NibbleDot {
    using NibbleDot::NibbleDot;
    static int place_of(int j) { return j % 8 / 2 * kLanes + j % 2 * 8 + j / 8; }

    void operator()(const uint8_t* codes, const float* scale, Float* out) const {
        std::copy_n(decode<1>(codes, scale).steps, kVectors, out);
    }
};
#else
struct Decoder : NibbleDecoder {
    using NibbleDecoder::NibbleDecoder;
    static int place_of(int j) { return j; }

    void operator()(const uint8_t* codes, const float* scale, Float* out) const {
        decode(codes, *scale, out);
    }
};
static_assert(kWidth == kDecodeRun);
#endif

// The panels take as long for one row of x as for kLanes, and decode more slowly.
inline bool suits(const PackedProduct& p) {
    const int64_t blocksize = 1 << p.weight.scales.block_shift;
    return !p.transpose && p.batch <= 3 * kBatch && blocksize >= kWidth &&
           p.outputs % blocksize == 0;
}

// `count` stored rows, `stride` bytes apart. Each has `tiles` tiles, and `scales` for their blocks.
struct Strip {
    const uint8_t* packed;
    int64_t count, tiles, stride;
    int shift;  // from tiles to blocks
    const float* scales[kRows];

    // `x` is [kRows, batch], and `sums` is [tiles, batch, kWidth]. This does kTile of the batch.
    template <int kTile>
    void add(const Decoder decode, const float* x, int64_t batch, float* sums) const {
        for (int64_t tile = 0; tile < tiles; ++tile, sums += batch * kWidth) {
            Float acc[kTile * kVectors];
#pragma GCC unroll 16
            for (int i = 0; i < kTile * kVectors; ++i) acc[i] = load(sums + i * kLanes);
            const uint8_t* codes = packed + tile * kWidth / 2;
            for (int64_t r = 0; r < count; ++r, codes += stride) {
                prefetch<kToL2>(codes, kRows * stride);
                Float weights[kVectors];
                decode(codes, scales[r] + (tile >> shift), weights);
#pragma GCC unroll 16
                for (int i = 0; i < kTile * kVectors; ++i)
                    acc[i] =
                        fma(weights[i % kVectors], broadcast(x[r * batch + i / kVectors]), acc[i]);
            }
#pragma GCC unroll 16
            for (int i = 0; i < kTile * kVectors; ++i) store(sums + i * kLanes, acc[i]);
        }
    }
};

// Of the blocks [begin, end) of the outputs. `x` is [inputs, batch], and `scales` is scratch.
inline void sum_rows(const PackedProduct& p, const float* x, int64_t begin, int64_t end,
                     float* scales, float* sums) {
    const Decoder decoder(p.weight.table);
    const int shift = p.weight.scales.block_shift;
    const int64_t blocks = end - begin;
    Strip strip = {nullptr, 0, (blocks << shift) / kWidth, p.outputs / 2, shift - log2_of(kWidth)};
    std::fill_n(sums, (blocks << shift) * p.batch, 0.0f);
    for (int64_t row = 0; row < p.inputs; row += kRows, x += kRows * p.batch) {
        strip.packed = p.weight.packed + (row * p.outputs + (begin << shift)) / 2;
        strip.count = std::min<int64_t>(kRows, p.inputs - row);
        for (int64_t r = 0; r < strip.count; ++r) {
            const int64_t first = (row + r) * (p.outputs >> shift) + begin;
            strip.scales[r] =
                float_scales(p.weight.scales, first, first + blocks, scales + r * blocks);
            prefetch<kToL2>(p.weight.scales.absmax, (first + kRows * (p.outputs >> shift)) *
                                                        (p.weight.scales.nested() ? 1 : 4));
        }
        for (int64_t m = 0; m < p.batch; m += kBatch)
            with_constant<kBatch>(p.batch - m, [&](auto tile) {
                strip.add<tile()>(decoder, x + m, p.batch, sums + m * kWidth);
            });
    }
}

template <class T> void multiply(const PackedProduct& p, const T* x, T* out) {
    const int shift = p.weight.scales.block_shift;
    float* turned = scratch<float, struct TurnedInput>(p.inputs * p.batch);
    float* sums = scratch<float, struct RowSums>(p.outputs * p.batch);
    float* scales = scratch<float, struct RowScales>(kRows * (p.outputs >> shift));
    for (int64_t m = 0; m < p.batch; ++m)
        for (int64_t c = 0; c < p.inputs; ++c)
            turned[c * p.batch + m] = to_float(x[m * p.inputs + c]);
    parallel_for(p.threads, p.outputs >> shift, [&](int, int64_t begin, int64_t end) {
        sum_rows(p, turned, begin, end, scales + kRows * begin, sums + (begin << shift) * p.batch);
        for (int64_t m = 0; m < p.batch; ++m)
            for (int64_t first = begin << shift; first < end << shift; first += kWidth) {
                const float* tile = sums + first * p.batch + m * kWidth;
                float ordered[kWidth];
                for (int j = 0; j < kWidth; ++j) ordered[j] = tile[Decoder::place_of(j)];
                for (int j = 0; j < kWidth; j += kLanes)
                    store(out + m * p.outputs + first + j,
                          load(ordered + j) + load(p.bias + first + j));
            }
    });
}

}  // namespace nybble::rows
