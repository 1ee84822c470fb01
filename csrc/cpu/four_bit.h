// Reading any stretch of a packed 4-bit tensor.
#pragma once

#include "cpu/simd.h"
#include "math/codebook.h"
#include "math/scales.h"

namespace nybble {

struct PackedTensor {
    const uint8_t* packed;
    Scales scales;
    const float* table;

    // Decodes the values [first, first + count) of the flattened tensor.
    template <class T>
    void decode(const NibbleDecoder& decoder, int64_t first, int64_t count, T* out) const {
        const auto one_at = [&](int64_t at) {
            return from_float<T>(table[nibble_at(packed, at)] *
                                 scales.of_block(at >> scales.block_shift));
        };
        const int64_t end = first + count;
        int64_t at = first;
        // An aligned run lies within one block.
        for (; at < end && at % kDecodeRun; ++at) *out++ = one_at(at);
        for (; at + kDecodeRun <= end; at += kDecodeRun) {
            Float values[kDecodeRun / kLanes];
            decoder.decode(packed + (at >> 1), scales.of_block(at >> scales.block_shift), values);
            for (const Float& vector : values) store(out, vector), out += kLanes;
        }
        for (; at < end; ++at) *out++ = one_at(at);
    }
};

}  // namespace nybble
