// Decoding and encoding 8-bit optimizer state. See math/dynamic_map.h.
#pragma once

#include "cpu/simd.h"
#include "math/dynamic_map.h"
#include "math/rules.h"

namespace nybble {

template <bool kSigned> NYBBLE_INLINE Float dynamic_entry(Int codes) {
    static constexpr DecadeLines<kSigned> lines;
    const auto on_its_line = [](Float centre) {
        const Int exponent = Int(centre) >> 23;
        return fma(centre, lookup8(lines.slopes, exponent), lookup8(lines.offsets, exponent));
    };
    const Float cell = __builtin_convertvector(codes - zero_code(kSigned), Float);
    return dynamic_entry<kSigned>(cell, on_its_line);
}

template <bool kSigned, bool kSquare>
void encode_state(const float* values, float reciprocal, uint8_t* codes) {
    for (int i = 0; i < kStateBlocksize; i += 4 * kLanes) {
        Int quartet[4];
        for (int part = 0; part < 4; ++part)
            quartet[part] =
                dynamic_code<kSigned, kSquare>(load(values + i + part * kLanes) * reciprocal);
        store_bytes(codes + i, quartet);
    }
}

}  // namespace nybble
