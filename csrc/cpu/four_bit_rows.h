// The untransposed 4-bit product of a small batch, which is the gradient of a layer's input. It is
// a weighted sum of stored rows, so a strip of rows at a time is decoded and added to the outputs.
//
// An adder does that for one strip, in tiles of kWidth outputs. It keeps output `j` of a tile at
// `place_of(j)`, and counts in `kUnit`s.
#pragma once

#include "cpu/blocks.h"
#include "cpu/four_bit_product.h"

namespace nybble::rows {

constexpr int kRows = 16;

// `count` stored rows, `stride` bytes apart. Each has `tiles` tiles, and `scales` for their blocks.
// The last row stands in for those after it, where x is zero.
struct Strip {
    int64_t count, tiles, stride;
    int shift;  // from tiles to blocks
    const uint8_t* codes[kRows];
    const float* scales[kRows];

    NYBBLE_INLINE const uint8_t* codes_at(int64_t row, int64_t byte) const {
        prefetch<kToL2>(codes[row], byte + kRows * stride);
        return codes[row] + byte;
    }
    float scale_of(int64_t row, int64_t tile) const { return scales[row][tile >> shift]; }
};

// Decodes a tile's part of a stored row.
#ifdef NYBBLE_ISA_AVX512
struct FloatDecoder : NibbleDot {
    using NibbleDot::NibbleDot;
    using Form = SingleFloats;
    static constexpr int kWidth = kDotRun;
    static int place_of(int j) { return j % 8 / 2 * kLanes + j % 2 * 8 + j / 8; }

    void operator()(const Strip& strip, int64_t row, int64_t tile, float* out) const {
        const float scale = strip.scale_of(row, tile);
        for (const Float step : decode<1>(strip.codes_at(row, tile * kWidth / 2), &scale).steps)
            store(out, step), out += kLanes;
    }
};
#else
struct FloatDecoder : NibbleDecoder {
    using NibbleDecoder::NibbleDecoder;
    using Form = SingleFloats;
    static constexpr int kWidth = kDecodeRun, kMaxBatch = 3 * std::max(kRegisters * kLanes / 64, 1);
    static int place_of(int j) { return j; }

    void operator()(const Strip& strip, int64_t row, int64_t tile, float* out) const {
        decode_run(*this, strip.codes_at(row, tile * kWidth / 2), strip.scale_of(row, tile), out);
    }
};
#endif

// The adder that keeps a tile's sums in registers, for a few rows of x at a time.
template <class Decoder> struct InRegisters : Decoder {
    using Decoder::Decoder;
    using Form = typename Decoder::Form;
    using Word = typename Form::Word;
    static constexpr int kVectors = Decoder::kWidth / kLanes;
    static constexpr int kBatch = std::max(kRegisters / 2 / kVectors, 1);
    static constexpr float kUnit = 1;

    // `x` is [words, batch], and `sums` is [tiles, batch, kWidth].
    void add(const Strip& strip, const Word* x, int64_t batch, float* sums) const {
        for (int64_t m = 0; m < batch; m += kBatch)
            with_constant<kBatch>(batch - m, [&](auto rows) {
                add_rows<rows()>(*this, strip, x + m, batch, sums + m * Decoder::kWidth);
            });
    }

private:
    template <int kTile>
    static void add_rows(const Decoder decode, const Strip& strip, const Word* x, int64_t batch,
                         float* sums) {
        for (int64_t tile = 0; tile < strip.tiles; ++tile, sums += batch * Decoder::kWidth) {
            Float acc[kTile * kVectors];
#pragma GCC unroll 16
            for (int i = 0; i < kTile * kVectors; ++i) acc[i] = load(sums + i * kLanes);
            const Word* words = x;
            for (int64_t r = 0; r < strip.count; r += Form::kInputsInWord, words += batch) {
                alignas(Float) Word weights[kVectors * kLanes];
                decode(strip, r, tile, weights);
#pragma GCC unroll 16
                for (int i = 0; i < kTile * kVectors; ++i)
                    acc[i] = Form::multiply_add(words[i / kVectors],
                                                weights + i % kVectors * kLanes, acc[i]);
            }
#pragma GCC unroll 16
            for (int i = 0; i < kTile * kVectors; ++i) store(sums + i * kLanes, acc[i]);
        }
    }
};

// The panels take as long for one row of x as for kLanes, and decode more slowly.
template <class Adder> bool suits(const PackedProduct& p) {
    const int64_t blocksize = 1 << p.weight.scales.block_shift;
    return !p.transpose && p.batch <= Adder::kMaxBatch && blocksize >= Adder::kWidth &&
           p.outputs % blocksize == 0;
}

// Of the blocks [begin, end) of the outputs. `x` is [words, batch], and `scales` is scratch.
template <class Adder, class Word>
void sum_rows(const PackedProduct& p, const Word* x, int64_t begin, int64_t end, float* scales,
              float* sums) {
    const Adder adder(p.weight.table);
    const int shift = p.weight.scales.block_shift;
    const int64_t blocks = end - begin, blocks_in_row = p.outputs >> shift;
    Strip strip = {0, (blocks << shift) / Adder::kWidth, p.outputs / 2,
                   shift - log2_of(Adder::kWidth)};
    std::fill_n(sums, (blocks << shift) * p.batch, 0.0f);
    for (int64_t row = 0; row < p.inputs; row += kRows) {
        strip.count = std::min<int64_t>(kRows, p.inputs - row);
        for (int64_t r = 0; r < kRows; ++r) {
            const int64_t first = (row + std::min(r, strip.count - 1)) * blocks_in_row + begin;
            strip.codes[r] = p.weight.packed + (first << shift) / 2;
            strip.scales[r] =
                float_scales(p.weight.scales, first, first + blocks, scales + r * blocks);
            prefetch<kToL2>(p.weight.scales.absmax,
                            (first + kRows * blocks_in_row) * (p.weight.scales.nested() ? 1 : 4));
        }
        adder.add(strip, x + row / Adder::Form::kInputsInWord * p.batch, p.batch, sums);
    }
}

template <class Adder, class T> void multiply(const PackedProduct& p, const T* x, T* out) {
    using Form = typename Adder::Form;
    constexpr int kWidth = Adder::kWidth;
    const int shift = p.weight.scales.block_shift;
    const int64_t words = ceil_div(p.inputs, kRows) * kRows / Form::kInputsInWord;
    auto* turned = scratch<typename Form::Word, struct TurnedInput>(words * p.batch);
    float* sums = scratch<float, struct RowSums>(p.outputs * p.batch);
    float* scales = scratch<float, struct RowScales>(kRows * (p.outputs >> shift));
    for (int64_t m = 0; m < p.batch; ++m)
        for (int64_t word = 0, c = 0; word < words; ++word, c += Form::kInputsInWord)
            turned[word * p.batch + m] =
                c < p.inputs ? Form::word_at(x + m * p.inputs + c, p.inputs - c) : 0;
    parallel_for(p.threads, p.outputs >> shift, [&](int, int64_t begin, int64_t end) {
        sum_rows<Adder>(p, turned, begin, end, scales + kRows * begin,
                        sums + (begin << shift) * p.batch);
        for (int64_t m = 0; m < p.batch; ++m)
            for (int64_t first = begin << shift; first < end << shift; first += kWidth) {
                const float* tile = sums + first * p.batch + m * kWidth;
                float ordered[kWidth];
                for (int j = 0; j < kWidth; ++j) ordered[j] = tile[Adder::place_of(j)];
                for (int j = 0; j < kWidth; j += kLanes)
                    store(out + m * p.outputs + first + j,
                          load(ordered + j) * Adder::kUnit + load(p.bias + first + j));
            }
    });
}

}  // namespace nybble::rows
