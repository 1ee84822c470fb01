// The untransposed 4-bit product of a small batch, which is the gradient of a layer's input. It is
// a weighted sum of stored rows, so a few rows at a time are decoded and added to the outputs.
#pragma once

#include "cpu/blocks.h"
#include "cpu/four_bit_product.h"

namespace nybble::rows {

constexpr int kVectors = kDecodeRun / kLanes, kRows = 16;
constexpr int kBatch = std::max(kRegisters / 2 / kVectors, 1);

// The panels take as long for one row of x as for kLanes, and decode more slowly.
inline bool suits(const PackedProduct& p) {
    return !p.transpose && p.outputs % kDecodeRun == 0 && p.batch <= 3 * kBatch;
}

// `count` stored rows, `stride` bytes apart, with the scale of each run as [count, runs].
struct Strip {
    const uint8_t* packed;
    const float* scales;
    int64_t count, runs, stride;

    // `x` is [kRows, batch], and `sums` is [runs, batch, kDecodeRun]. This does kTile of the batch.
    template <int kTile>
    void add(const NibbleDecoder decoder, const float* x, int64_t batch, float* sums) const {
        for (int64_t run = 0; run < runs; ++run, sums += batch * kDecodeRun) {
            Float acc[kTile * kVectors];
#pragma GCC unroll 16
            for (int i = 0; i < kTile * kVectors; ++i) acc[i] = load(sums + i * kLanes);
            // Each run fetches a quarter of the next strip's lines beside it.
            for (int r = run % 4; r < kRows; r += 4)
                prefetch<kToL2>(packed, (kRows + r) * stride + run / 4 * 64);
#pragma GCC unroll 4
            for (int64_t r = 0; r < count; ++r) {
                Float weights[kVectors];
                decoder.decode(packed + r * stride + run * kDecodeRun / 2, scales[r * runs + run],
                               weights);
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

// Writes the scale of each of `runs` runs from the value `first` on. `spare` holds as many.
inline void scale_runs(const Scales& scales, int64_t first, int64_t runs, float* spare, float* to) {
    const int shift = scales.block_shift - log2_of(kDecodeRun);
    const int64_t run = first / kDecodeRun, block = run >> shift;
    const float* found = float_scales(scales, block, ((run + runs - 1) >> shift) + 1, spare);
    for (int64_t i = 0; i < runs; ++i) to[i] = found[((run + i) >> shift) - block];
}

// Of the runs [begin, end) of the outputs. `x` is [inputs, batch], and `scales` is scratch.
inline void sum_rows(const PackedProduct& p, const float* x, int64_t begin, int64_t end,
                     float* scales, float* sums) {
    const NibbleDecoder decoder(p.weight.table);
    const int64_t runs = end - begin;
    std::fill_n(sums, runs * p.batch * kDecodeRun, 0.0f);
    for (int64_t row = 0; runs && row < p.inputs; row += kRows, x += kRows * p.batch) {
        const int64_t first = row * p.outputs + begin * kDecodeRun;
        const Strip strip = {p.weight.packed + first / 2, scales,
                             std::min<int64_t>(kRows, p.inputs - row), runs, p.outputs / 2};
        for (int64_t r = 0; r < strip.count; ++r)
            scale_runs(p.weight.scales, first + r * p.outputs, runs, scales + kRows * runs,
                       scales + r * runs);
        for (int64_t m = 0; m < p.batch; m += kBatch)
            with_constant<kBatch>(p.batch - m, [&](auto tile) {
                strip.add<tile()>(decoder, x + m, p.batch, sums + m * kDecodeRun);
            });
    }
}

template <class T> void multiply(const PackedProduct& p, const T* x, T* out) {
    const int64_t runs = p.outputs / kDecodeRun;
    float* turned = scratch<float, struct TurnedInput>(p.inputs * p.batch);
    float* sums = scratch<float, struct RowSums>(p.outputs * p.batch);
    float* scales = scratch<float, struct RunScales>((kRows + 1) * runs);
    for (int64_t m = 0; m < p.batch; ++m)
        for (int64_t c = 0; c < p.inputs; ++c)
            turned[c * p.batch + m] = to_float(x[m * p.inputs + c]);
    parallel_for(p.threads, runs, [&](int, int64_t begin, int64_t end) {
        const int64_t size = p.batch * kDecodeRun;
        sum_rows(p, turned, begin, end, scales + (kRows + 1) * begin, sums + begin * size);
        for (int64_t m = 0; m < p.batch; ++m)
            for (int64_t j = begin * kDecodeRun; j < end * kDecodeRun; j += kLanes) {
                const float* sum = sums + j / kDecodeRun * size + m * kDecodeRun + j % kDecodeRun;
                store(out + m * p.outputs + j, load(sum) + load(p.bias + j));
            }
    });
}

}  // namespace nybble::rows
