// Decoding and encoding 8-bit optimizer state. See math/dynamic_map.h.
#pragma once

#include "cpu/simd.h"
#include "math/dynamic_map.h"
#include "math/rules.h"

namespace nybble {

// From the centre of a cell to its entry: a line for each decade, found by the centre's exponent.
// 0 and 1 lie eight binades apart, so they share the place that is left, and a line through both.
template <bool kSigned> struct DecadeLines {
    float slopes[8] = {}, offsets[8] = {};

    constexpr DecadeLines() {
        constexpr int first = kSigned ? 127 : 128;  // the biased exponent of decade 0
        for (int decade = 0; decade < kDecades; ++decade) {
            const double top = decade_top(decade);
            slopes[(first + decade) % 8] = float(0.9 * top / decade_cells(kSigned, decade));
            offsets[(first + decade) % 8] = float(-0.8 * top);
        }
        // The slope is a power of two, so that 0 comes out exactly.
        slopes[(first + kDecades) % 8] = 1.0f / 128;
        offsets[(first + kDecades) % 8] = (kSigned ? -0.5f : -1.5f) / 128;
    }
};

template <bool kSigned> NYBBLE_INLINE Float dynamic_entry(Int codes) {
    static constexpr DecadeLines<kSigned> lines;
    const Float cell = __builtin_convertvector(kSigned ? codes - 127 : codes, Float);
    const Float centre = kSigned ? abs_of(cell) + 0.5f : cell + 1.5f;
    const Int exponent = Int(centre) >> 23;
    const Float size =
        fma(centre, lookup8(lines.slopes, exponent), lookup8(lines.offsets, exponent));
    return kSigned ? with_sign_of(size, cell) : min_of(size, broadcast(1));
}

template <bool kSigned> void encode_state(const float* values, float reciprocal, uint8_t* codes) {
    for (int i = 0; i < kStateBlocksize; i += 4 * kLanes) {
        Int quartet[4];
        for (int part = 0; part < 4; ++part)
            quartet[part] = dynamic_code<kSigned>(load(values + i + part * kLanes) * reciprocal);
        store_bytes(codes + i, quartet);
    }
}

}  // namespace nybble
