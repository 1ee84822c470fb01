// The dynamic map of 8-bit optimizer state, by arithmetic and without a search.
//
// Decade d of 0 to 6 spans [0.1, 1] * 10^(d - 6). The signed map cuts it into 2^d cells, the
// unsigned one into twice as many, and the entries are the cells' centres. Number the cells so that
// a decade starts at a power of two: then a magnitude's position is a line within each decade, and
// since the lines get flatter, it is the least of them. Both maps also hold 0 and +1.
#pragma once

#include "math/lanes.h"

namespace nybble {

constexpr int kDecades = 7;
// Smaller state becomes zero, so that none of it decays into subnormals.
constexpr float kSmallestScale = 0x1p-100f;

constexpr double decade_top(int decade) {
    double top = 1;
    for (int above = kDecades - 1; above > decade; --above) top /= 10;
    return top;
}

constexpr int decade_cells(bool is_signed, int decade) { return (is_signed ? 1 : 2) << decade; }
constexpr int zero_code(bool is_signed) { return is_signed ? 127 : 0; }

inline float stored_scale(float absmax) { return absmax < kSmallestScale ? 0.0f : absmax; }
inline float reciprocal_of(float scale) { return scale < kSmallestScale ? 0.0f : 1 / scale; }

template <bool kSigned, int kDecade = kDecades - 1, class V> NYBBLE_INLINE V position_of(V size) {
    using L = Lanes<V>;
    constexpr double cells = decade_cells(kSigned, kDecade);
    constexpr float slope = cells / (0.9 * decade_top(kDecade)), offset = cells * 8 / 9;
    const V line = L::fma(size, L::of(slope), L::of(offset));
    if constexpr (kDecade == 0)
        return line;
    else
        return least_of(line, position_of<kSigned, kDecade - 1>(size));
}

// The code of the entry nearest to `value`, which lies in [-1, 1]. Of a mean square only zero
// gets the code of zero: one that became 0 could make the next step enormous.
template <bool kSigned, bool kSquare, class V>
NYBBLE_INLINE typename Lanes<V>::Integer dynamic_code(V value) {
    using L = Lanes<V>;
    const V position = position_of<kSigned>(kSquare ? value : abs_of(value));
    // The first fifth of a decade's first cell is nearer to the last entry of the decade below.
    const V decade_start = keep_bits(position - 0.2f, kInfinityBits);
    V cell = min_of(position, L::fma(decade_start, L::of(2), L::of(-1)));
    constexpr float cells = decade_cells(kSigned, kDecades - 1);
    const auto is_one = value > 1 - 0.225f / cells;
    if constexpr (kSquare)
        cell = value > 0 ? max_of(cell, L::of(kSigned ? 1 : 2)) : L::of(kSigned ? 0 : 1);
    else
        cell = with_sign_of(cell, value);
    return L::truncate(is_one ? L::of(2 * cells) : cell) + (kSigned ? 127 : -1);
}

// From a cell's number to its entry: a line for each decade, found by the number's exponent. The
// cells of 0 and 1 share the place that is left, and a line through both. For that, a signed cell's
// number is taken four times.
template <bool kSigned> struct DecadeLines {
    float slopes[8] = {}, drops[8] = {};

    constexpr DecadeLines() {
        constexpr int first = kSigned ? 129 : 128;  // the biased exponent of decade 0
        for (int decade = 0; decade < kDecades; ++decade) {
            const double top = decade_top(decade),
                         width = 0.9 * top / decade_cells(kSigned, decade);
            slopes[(first + decade) % 8] = float(kSigned ? width / 4 : width);
            drops[(first + decade) % 8] = float(0.8 * top - width / 2);
        }
        slopes[(first + kDecades) % 8] = kSigned ? 1.0f / 512 : 1.0f / 255;
        drops[(first + kDecades) % 8] = kSigned ? 0 : 1.0f / 255;
    }
};

template <class V> struct Line {
    V slope, drop;
};

// The entry that `code` names. line_at(i) gives the DecadeLines at the low three bits of i.
template <bool kSigned, class V, class LineAt>
NYBBLE_INLINE V dynamic_entry(V code, const LineAt& line_at) {
    using L = Lanes<V>;
    const V cell = kSigned ? L::fma(code, L::of(4), L::of(-4 * zero_code(true))) : code + 1;
    const Line<V> line = line_at(bit_cast<typename L::Bits>(cell) >> 23);
    return L::fma(cell, line.slope, -(kSigned ? with_sign_of(line.drop, cell) : line.drop));
}

}  // namespace nybble
