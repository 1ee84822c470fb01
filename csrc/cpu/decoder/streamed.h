// Products with a few tokens, which are bound by memory: each weight is used as it arrives.
#pragma once

#include "cpu/blocks.h"
#include "cpu/decoder/rows.h"

namespace nybble {

// out[token, j] = factor * (x[token] . matrix[j]) + bias[j], or that added to `out`, for the tokens
// [first_token, end_token). The rows of matrix and bias are counted from `first_row`.
struct Product {
    const NybbleMatrix* matrix;
    const float* x;
    int64_t x_stride;
    float* out;
    int64_t out_stride;
    NybbleFloats bias;
    float factor;
    bool adds;
    int64_t first_token, end_token, first_row, outputs;
    const float* arranged = nullptr;  // x, for a matrix in groups

    // `sums` is [tokens, stride], for the matrix's rows [first, first + count).
    void finish(const float* sums, int64_t stride, int64_t token, int64_t tokens, int64_t first,
                int64_t count, float* spare) const {
        if (bias.values) read_floats(bias, first, count, spare);
        for (int64_t t = token; t < token + tokens; ++t, sums += stride) {
            float* row = out + t * out_stride + (first - first_row);
            const float* start = adds ? row : bias.values ? spare : nullptr;
            each_vector(count, [=, factor = factor](int64_t i, auto n) {
                store(row + i, load(sums + i, n) * factor + (start ? load(start + i, n) : Float{}),
                      n);
            });
        }
    }
};

// The scale of each run of 64 values in the rows [first, first + count). It may lie in `buffer`.
inline const float* scales_of_rows(const NybbleMatrix& m, int64_t first, int64_t count,
                                   float* buffer) {
    const Scales scales(m.absmax, m.blocksize, m.nested_absmax, m.nested_code, m.nested_offset,
                        m.nested_blocksize);
    const int64_t begin = first * m.inputs / kDotRun, end = begin + count * m.inputs / kDotRun;
    if (m.blocksize == kDotRun) {
        const int64_t size = scales.nested() ? 1 : sizeof(float);
        for (int64_t byte = 0; byte <= (end - begin) * size; byte += 64)
            prefetch<kToL2>(m.absmax, end * size + byte);
        return float_scales(scales, begin, end, buffer);
    }
    for (int64_t run = begin; run < end; ++run)
        buffer[run - begin] = scales.of_block(run * kDotRun >> scales.block_shift);
    return buffer;
}

constexpr int kStreamedRows = 4, kStreamedTokens = kRegisters > 16 ? 4 : 2;
constexpr int64_t kBytesAhead = 4096;

// Calls tile(tokens, rows, sums) for each few of `count` rows. The last row stands in for any after
// it.
template <class Tile>
void each_tile(int64_t tokens, int64_t count, float* sums, int64_t stride, const Tile& tile) {
    with_constant<kStreamedTokens>(tokens, [&](auto batch) {
        for (int64_t row = 0; row < count; row += kStreamedRows) {
            int64_t rows[kStreamedRows];
            for (int r = 0; r < kStreamedRows; ++r) rows[r] = std::min(row + r, count - 1);
            Float lanes[kStreamedRows][batch()] = {};
            tile(batch, rows, lanes);
            unrolled<kStreamedRows, batch()>(
                [&](int r, int t) { sums[t * stride + rows[r]] = reduce_add(lanes[r][t]); });
        }
    });
}

// A tile's rows are too short for the hardware's prefetcher, but the tiles follow one another.
// This fetches as many bytes of a later tile, in order, as the tile reads from `read` to `read +
// step`.
template <int kStep>
NYBBLE_INLINE void fetch_ahead(const void* tile, int64_t row_bytes, int64_t read) {
    const int64_t ahead = std::max(kStreamedRows * row_bytes, kBytesAhead) + kStreamedRows * read;
    for (int byte = 0; byte < kStreamedRows * kStep; byte += 64) prefetch(tile, ahead + byte);
}

// `x` is [tokens, runs], and `scales` [count, runs].
inline void stream_nibbles(const NibbleDot& dot, const uint8_t* packed, const float* scales,
                           int64_t count, int64_t runs, const NibbleDot::Activations* x,
                           int64_t tokens, float* sums, int64_t stride) {
    constexpr int kBytes = kDotRun / 2;
    each_tile(tokens, count, sums, stride, [=](auto batch, const int64_t* rows, auto* lanes) {
        for (int64_t run = 0; run < runs; ++run) {
            fetch_ahead<kBytes>(packed + rows[0] * runs * kBytes, runs * kBytes, run * kBytes);
            unrolled<kStreamedRows, 1>([&](int r, int) {
                const int64_t at = rows[r] * runs + run;
                const auto weights = dot.decode<1>(packed + at * kBytes, scales + at);
                unrolled<1, batch()>([&](int, int t) {
                    lanes[r][t] = dot.accumulate(weights, x[t * runs + run], lanes[r][t]);
                });
            });
        }
        unrolled<kStreamedRows, batch()>([&](int r, int t) { lanes[r][t] *= NibbleDot::kUnit; });
    });
}

template <class T>
__attribute__((noinline)) Float dot_of_rest(const T* weights, const float* x, int64_t count) {
    return load(weights, count) * load(x, count);
}

template <class T>
void stream_values(const T* weights, int64_t count, int64_t inputs, const float* x,
                   int64_t x_stride, int64_t tokens, float* sums, int64_t stride) {
    each_tile(tokens, count, sums, stride, [=](auto batch, const int64_t* rows, auto* lanes) {
        int64_t i = 0;
        for (; i + kLanes <= inputs; i += kLanes) {
            fetch_ahead<kLanes * sizeof(T)>(weights + rows[0] * inputs, inputs * sizeof(T),
                                            i * sizeof(T));
            unrolled<kStreamedRows, batch()>([&](int r, int t) {
                lanes[r][t] = fma(load(weights + rows[r] * inputs + i), load(x + t * x_stride + i),
                                  lanes[r][t]);
            });
        }
        if (i == inputs) return;
        unrolled<kStreamedRows, batch()>([&](int r, int t) {
            lanes[r][t] +=
                dot_of_rest(weights + rows[r] * inputs + i, x + t * x_stride + i, inputs - i);
        });
    });
}

}  // namespace nybble
