// The 4-bit product in bfloat16 on AMX. W is the left operand, because a tile's rows are then
// rows of W as they are stored. So x and the result are transposed, which costs little.
#pragma once

#include "cpu/amx.h"
#include "cpu/tile_operands.h"

namespace nybble::tiles {

constexpr int kChunkBatch = 256;
constexpr int kMaxBatchInRegisters = 3;  // measured on Sapphire Rapids
constexpr int kMaxBatchInRows = 12;
// The L2 cache holds the sums of a panel's strips, and the part of x that they all read.
constexpr int kPanelStrips = 16, kPartValues = 256 * 1024;

using Sums = float[kStripOutputs][kSide];

// The memory of one thread.
struct Buffers {
    DecodedStrip decoded;
    Sums sums[kPanelStrips * kChunkBatch / kSide];  // [strips, tiles of the chunk]
};

// Registers 0 to 3 hold the sums of both halves of the strip with two tiles of x.
constexpr int kUpper = 4, kLower = 5, kFirstX = 6;

template <int kTile> NYBBLE_INLINE void start_sums(const Sums* sums, bool is_first) {
    if (is_first) return amx::zero<2 * kTile>(), amx::zero<2 * kTile + 1>();
    amx::load<2 * kTile>(sums[kTile][0], amx::kRowBytes);
    amx::load<2 * kTile + 1>(sums[kTile][kSide], amx::kRowBytes);
}

template <int kTile> NYBBLE_INLINE void store_sums(Sums* sums) {
    amx::store<2 * kTile>(sums[kTile][0], amx::kRowBytes);
    amx::store<2 * kTile + 1>(sums[kTile][kSide], amx::kRowBytes);
}

template <bool kTwoTiles>
void multiply_strip(const Strip& strip, DecodedStrip& decoded, const Chunk& chunk, int64_t tile,
                    Sums* sums) {
    constexpr int64_t kWeightStride = kStripStride * sizeof(BFloat16);
    const int64_t inputs = strip.inputs, second = chunk.tile_words();
    const uint32_t* x = chunk.at(tile, strip.input);
    start_sums<0>(sums, strip.input == 0);
    if (kTwoTiles) start_sums<1>(sums, strip.input == 0);
    for (int64_t c = 0; c < inputs; c += kStepInputs, x += kSide * kSide) {
        amx::stream<kFirstX>(x, amx::kRowBytes);
        amx::load<kUpper>(decoded.row(0) + c, kWeightStride);
        amx::multiply_add<0, kUpper, kFirstX>();
        amx::load<kLower>(decoded.row(kSide) + c, kWeightStride);
        amx::multiply_add<1, kLower, kFirstX>();
        if (!kTwoTiles) continue;
        amx::stream<kFirstX + 1>(x + second, amx::kRowBytes);
        amx::multiply_add<2, kUpper, kFirstX + 1>();
        amx::multiply_add<3, kLower, kFirstX + 1>();
    }
    store_sums<0>(sums);
    if (kTwoTiles) store_sums<1>(sums);
}

inline void write_panel(const PackedProduct& p, const Chunk& chunk, const Buffers& buffers,
                        int64_t begin, int64_t end, BFloat16* out) {
    for (int64_t tile = 0; tile < chunk.tiles(); ++tile) {
        const int64_t batch = std::min<int64_t>(kSide, chunk.batch - tile * kSide);
        for (int64_t j = 0; j < end - begin; j += kSide) {
            const Sums& sums = buffers.sums[j / kStripOutputs * chunk.tiles() + tile];
            Square square;
            std::memcpy(square, sums[j % kStripOutputs], sizeof square);
            transpose(square);
            const auto inside = __mmask16((1 << std::min<int64_t>(kSide, end - begin - j)) - 1);
            const Float bias = _mm512_maskz_loadu_ps(inside, p.bias + begin + j);
            for (int64_t m = 0; m < batch; ++m)
                _mm256_mask_storeu_epi16(out + (tile * kSide + m) * p.outputs + begin + j, inside,
                                         __m256i(_mm512_cvtneps_pbh(Float(square[m]) + bias)));
        }
    }
}

inline void sum_panel(const PackedProduct& p, const Chunk& chunk, Buffers& buffers, int64_t begin,
                      int64_t end) {
    const int64_t tiles = chunk.tiles();
    // Outputs along the stored rows share cache lines with the next strips, which must come soon.
    const int64_t part_inputs =
        kStripInputs * (p.transpose ? kPartValues / (tiles * kSide * kStripInputs) : 1);
    for (int64_t part = 0; part < p.inputs; part += part_inputs) {
        const int64_t part_end = std::min(part + part_inputs, p.inputs);
        Sums* sums = buffers.sums;
        for (int64_t output = begin; output < end; output += kStripOutputs, sums += tiles) {
            Fetcher fetcher = {output + kStripOutputs, part, part_end - part};
            for (int64_t input = part; input < part_end; input += kStripInputs) {
                const Strip strip = {output, std::min<int64_t>(kStripOutputs, end - output), input,
                                     std::min<int64_t>(kStripInputs, part_end - input)};
                if (p.transpose)
                    decode_rows(p, strip, fetcher, buffers.decoded);
                else
                    decode_columns(p, strip, buffers.decoded);
                for (int64_t tile = 0; tile + 1 < tiles; tile += 2)
                    multiply_strip<true>(strip, buffers.decoded, chunk, tile, sums + tile);
                if (tiles % 2)
                    multiply_strip<false>(strip, buffers.decoded, chunk, tiles - 1,
                                          sums + tiles - 1);
            }
        }
    }
}

inline void multiply_outputs(const PackedProduct& p, const Chunk& chunk, Buffers& buffers,
                             int64_t begin, int64_t end, BFloat16* out) {
    amx::configure();
    for (; begin < end; begin += kPanelStrips * kStripOutputs) {
        const int64_t stop = std::min(begin + kPanelStrips * kStripOutputs, end);
        sum_panel(p, chunk, buffers, begin, stop);
        write_panel(p, chunk, buffers, begin, stop, out);
    }
    amx::release();
}

// There must be inputs.
inline void multiply(const PackedProduct& p, const BFloat16* x, BFloat16* out) {
    const int64_t runs = ceil_div(p.inputs, kDotRun);
    const Chunk largest = {nullptr, std::min<int64_t>(kChunkBatch, p.batch), runs};
    auto* words = scratch<uint32_t, Chunk>(largest.tiles() * largest.tile_words());
    auto* buffers = scratch<Buffers, Buffers>(p.threads);
    for (int64_t first = 0; first < p.batch; first += kChunkBatch) {
        const Chunk chunk = {words, std::min<int64_t>(kChunkBatch, p.batch - first), runs};
        const auto fill = [&](int, int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i)
                chunk.fill(p, x + first * p.inputs, i / runs, i % runs * kDotRun);
        };
        parallel_for(useful_threads(p.threads, chunk.batch * p.inputs), chunk.tiles() * runs, fill);
        parallel_for(p.threads, ceil_div(p.outputs, kStripOutputs),
                     [&](int thread, int64_t begin, int64_t end) {
                         multiply_outputs(p, chunk, buffers[thread], begin * kStripOutputs,
                                          std::min(end * kStripOutputs, p.outputs),
                                          out + first * p.outputs);
                     });
    }
}

}  // namespace nybble::tiles
