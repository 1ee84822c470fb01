// The codes of 4-bit optimizer state, which formats/state/nibbles.py explains.
#pragma once

#include "math/dynamic_map.h"

namespace nybble {

constexpr float kLowestMean = 1.5f, kMeanSpan = 14.5f;
constexpr int kSquareShift = 23, kSquareBase = 127 - 15;
constexpr int kMeanShift = 22, kMeanBase = 2 * 127 + 1;

// The scale of a mean square is never 0, so that none of its values is.
inline float nibble_scale(float absmax, bool is_square) {
    return is_square && absmax < kSmallestScale ? kSmallestScale : stored_scale(absmax);
}

// What a value's hash is multiplied by, to give each slot a draw of its own.
constexpr uint32_t slot_mixer(int slot) {
    return slot == 0 ? 0x2c1b3c6du : slot == 1 ? 0x297a2d39u : 0x1b56c4e9u;
}

inline float nibble_entry(uint32_t code, bool is_square) {
    if (is_square) return bit_cast<float>((code + kSquareBase) << kSquareShift);
    const float size = bit_cast<float>(((code & 7) + kMeanBase) << kMeanShift) - kLowestMean;
    return with_sign_of(size * (1 / kMeanSpan), bit_cast<float>(code << 28));
}

// One of the two codes around `value`, which lies in [-1, 1]. Over all draws it is right on
// average.
template <bool kSquare, class V>
NYBBLE_INLINE typename Lanes<V>::Integer nibble_code(V value, typename Lanes<V>::Bits draw) {
    using L = Lanes<V>;
    using Bits = typename L::Bits;
    using Integer = typename L::Integer;
    constexpr int kShift = kSquare ? kSquareShift : kMeanShift;
    const V size = kSquare ? value : L::fma(abs_of(value), L::of(kMeanSpan), L::of(kLowestMean));
    const Integer top = Integer(bit_cast<Bits>(size) + (draw >> (32 - kShift))) >> kShift;
    if constexpr (kSquare)
        return min_of(max_of(top - kSquareBase, Integer{}), Integer{} + 15);
    else
        return min_of(top - kMeanBase, Integer{} + 7) | (bit_cast<Integer>(value) >> 28 & 8);
}

}  // namespace nybble
