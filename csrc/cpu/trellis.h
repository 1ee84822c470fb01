// Trellis codes, as formats/trellis.py describes them.
#pragma once

#include "cpu/groups.h"

namespace nybble::trellis {

constexpr int kBlock = 64, kVectors = kBlock / kLanes;
constexpr uint64_t kSigns = 0x9E3779B97F4A7C15;

NYBBLE_INLINE Float level_of(Int ranks, int bits) {
    const Float odd = fma(as_floats(ranks), broadcast(2), broadcast(1 - (2 << bits)));
    return odd * (Float(magnitude_bits(odd)) + float(2 << bits));
}

// The bits of a block's word that belong to one of its vectors.
NYBBLE_INLINE Unsigned bits_of(uint64_t word, int vector) {
    return (Unsigned{} + uint32_t(word >> vector * kLanes)) >> Unsigned(lane_numbers()) & 1;
}

NYBBLE_INLINE Float with_signs(Float values, int vector) {
    return Float(Unsigned(values) ^ bits_of(kSigns, vector) << 31);
}

NYBBLE_INLINE void hadamard(Float (&block)[kVectors]) {
#pragma GCC unroll 4
    for (int gap = 1; gap < kLanes; gap *= 2) {
        const Float signs = (lane_numbers() & gap) == 0 ? broadcast(1) : broadcast(-1);
        for (Float& values : block)
            values = fma(values, signs, picked(values, Unsigned(lane_numbers() ^ gap)));
    }
#pragma GCC unroll 4
    for (int gap = 1; gap < kVectors; gap *= 2)
        for (int at = 0; at < kVectors; ++at) {
            if (at & gap) continue;
            const Float low = block[at], high = block[at + gap];
            block[at] = low + high, block[at + gap] = low - high;
        }
}

// Decodes the columns [begin, end) of a row. `factors` begin with its block `first_block`.
inline void decode_columns(const GroupedWeight& w, const Factors& factors, int64_t first_block,
                           int64_t row, int64_t begin, int64_t end, float* out) {
    for (int64_t start = begin / kBlock * kBlock; start < end; start += kBlock) {
        const uint8_t* codes = w.codes + row * w.row_bytes() + start / 8;
        const auto path = load_as<uint64_t>(codes);
        Unsigned ranks[kVectors];
        for (int at = 0; at < kVectors; ++at)
            ranks[at] = bits_of(path << 1, at) | bits_of(path ^ path << 2, at) << 1;
        for (int plane = 1; plane < w.bits; ++plane) {
            const auto word = load_as<uint64_t>(codes + plane * (w.columns / 8));
            for (int at = 0; at < kVectors; ++at) ranks[at] |= bits_of(word, at) << (plane + 1);
        }
        Float block[kVectors];
        for (int at = 0; at < kVectors; ++at) block[at] = level_of(Int(ranks[at]), w.bits);
        hadamard(block);
        const float scale = factors.scales[start / kBlock - first_block];
        for (int at = 0; at < kVectors; ++at) {
            const int64_t column = start + at * kLanes;
            if (column >= begin && column < end)  // adding zero turns -0 into 0
                store(out + column - begin, (with_signs(block[at], at) + 0.0f) * scale);
        }
    }
}

// What GroupProduct needs for them.
void arrange(const float* x, int64_t columns, float* out);
GroupProduct::Tile tile_for(int bits, int batch);

}  // namespace nybble::trellis
