// Trellis codes, as formats/trellis.py describes them.
//
// The product rotates x instead of the weights. Each lane takes a word of every plane, so a step
// covers 32 * kLanes columns, and transposing the words' bits gives the ranks.
#pragma once

#include "cpu/groups.h"

namespace nybble::trellis {

constexpr int kBlock = 64, kVectors = kBlock / kLanes, kStep = 32 * kLanes;
constexpr uint64_t kSigns = 0x9E3779B97F4A7C15;
constexpr int kRows = GroupProduct::kRows;

template <class Body> void with_bits(int bits, const Body& body) {
    if (bits == 2) return body(std::integral_constant<int, 2>{});
    if (bits == 3) return body(std::integral_constant<int, 3>{});
    if (bits == 4) return body(std::integral_constant<int, 4>{});
    if (bits == 5) return body(std::integral_constant<int, 5>{});
    body(std::integral_constant<int, 6>{});
}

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

// Rotates x, and within each step puts the columns together that are the same bit of their words.
inline void arrange(const float* x, int64_t columns, float* out) {
    for (int64_t start = 0; start < columns; start += kStep) {
        const int words = std::min<int64_t>(kStep, columns - start) / 32;
        float rotated[kStep];
        for (int first = 0; first < 32 * words; first += kBlock) {
            Float block[kVectors];
            for (int at = 0; at < kVectors; ++at)
                block[at] = with_signs(load(x + start + first + at * kLanes), at);
            hadamard(block);
            std::memcpy(rotated + first, block, sizeof block);
        }
        for (int word = 0; word < words; ++word)
            for (int bit = 0; bit < 32; ++bit)
                out[start + bit * words + word] = rotated[32 * word + bit];
    }
}

// The ranks of one step of a row. Field n of word j is that of each lane's column kField * n + j.
template <int kBits> class Ranks {
public:
    static constexpr int kField = kBits <= 3 ? 4 : 8, kLevels = 2 << kBits;

    // A row's last step may read into the next plane, but nothing is read from `end` on.
    NYBBLE_INLINE Ranks(const uint8_t* codes, int64_t plane_bytes, const uint8_t* end) {
        using Paths = uint64_t __attribute__((vector_size(sizeof(Unsigned))));
        const auto read = [=](int plane) {
            const uint8_t* from = codes + plane * plane_bytes;
            prefetch(from, kRows * kBits * plane_bytes);
            if (__builtin_expect(end - from >= int(sizeof(Paths)), true))
                return load_as<Paths>(from);
            Paths rest = {};
            std::memcpy(&rest, from, end - from);
            return rest;
        };
        const Paths path = read(0);
        words_[0] = Unsigned(path << 1), words_[1] = Unsigned(path ^ path << 2);
#pragma GCC unroll 8
        for (int plane = 1; plane < kBits; ++plane) words_[plane + 1] = Unsigned(read(plane));
#pragma GCC unroll 4
        for (int gap = 1; gap < kField; gap *= 2) {
            const uint32_t mask = ~0u / ((1 << gap) + 1);
#pragma GCC unroll 8
            for (int at = 0; at < kField; ++at) {
                if (at & gap) continue;
                const Unsigned low = words_[at], high = words_[at + gap];
                words_[at] = ((low ^ high << gap) & mask) ^ high << gap;
                words_[at + gap] = ((low >> gap ^ high) & mask) ^ high;
            }
        }
    }

    // Returns the levels of the next field of a word. `table` has those of the first ranks.
    NYBBLE_INLINE Float take(int word, const float* table) {
        const Unsigned ranks = words_[word];
        words_[word] >>= kField;
        if constexpr (kHasFastLookup && kLevels <= kTableSize) return lookup(table, ranks);
#ifdef NYBBLE_ISA_AVX512
        if constexpr (kLevels <= 64)
            return lookup_among < kLevels<32 ? 32 : kLevels>(table, Int(ranks));
#endif
        return level_of(Int(ranks) & (kLevels - 1), kBits);
    }

private:
    Unsigned words_[kField] = {};
};

// sums[b][r] = x[b] * W[row + r]. A short step reads up to a vector past its inputs.
template <int kBits, int kBatch>
void multiply_tile(const GroupedWeight& w, const Factors& factors, int64_t row, int64_t rows,
                   const float* x, float (*sums)[kRows]) {
    constexpr int kField = Ranks<kBits>::kField, kChains = 4 / kBatch;
    const int64_t columns = w.columns, row_bytes = w.row_bytes();
    const uint8_t* const end = w.codes + w.rows * row_bytes;
    alignas(64) float table[64];
    for (int first = 0; first < std::min(std::max(2 << kBits, kTableSize), 64); first += kLanes)
        store(table + first, level_of(lane_numbers() + first, kBits));
    Float totals[kRows][kBatch] = {};
    for (int64_t start = 0; start < columns; start += kStep) {
        const int words = std::min<int64_t>(kStep, columns - start) / 32;
#pragma GCC unroll 1
        for (int64_t r = 0; r < rows; ++r) {
            Ranks<kBits> ranks(w.codes + (row + r) * row_bytes + start / 8, columns / 8, end);
            Float chains[kBatch][kChains] = {};
            const float* inputs = x + start;
#pragma GCC unroll 2
            for (int field = 0; field < 32 / kField; ++field) {
#pragma GCC unroll 8
                for (int word = 0; word < kField; ++word, inputs += words) {
                    const Float levels = ranks.take(word, table);
#pragma GCC unroll 4
                    for (int b = 0; b < kBatch; ++b) {
                        Float& chain = chains[b][word % kChains];
                        chain = fma(levels, load(inputs + b * columns), chain);
                    }
                }
            }
            const Float scales = picked(load(factors.scales + (r * columns + start) / kBlock),
                                        Unsigned(lane_numbers()) >> 1);
#pragma GCC unroll 4
            for (int b = 0; b < kBatch; ++b) {
                for (int chain = 1; chain < kChains; ++chain) chains[b][0] += chains[b][chain];
                Float& total = totals[r][b];
                total = lane_numbers() < words ? fma(chains[b][0], scales, total) : total;
            }
        }
    }
    for (int at = 0; at < kBatch * kRows; ++at)
        sums[at / kRows][at % kRows] = reduce_add(totals[at % kRows][at / kRows]);
}

}  // namespace nybble::trellis
