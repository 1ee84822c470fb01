// Reading any stretch of a packed 4-bit tensor.
#pragma once

#include "cpu/simd.h"
#include "math/scales.h"

namespace nybble {

struct PackedTensor {
    const uint8_t* packed;
    Scales scales;
    const float* table;

    // Decodes the values [first, first + count) of the flattened tensor.
    template <class T>
    void decode(const NibbleDecoder& decoder, int64_t first, int64_t count, T* out) const {
        const int64_t end = first + count;
        int64_t at = first;
        // An aligned run lies within one block.
        const auto decode_up_to = [&](int64_t stop) {
            if (at == stop) return;
            const float scale = scales.of_block(at >> scales.block_shift);
            const auto put = [&](int code) { *out++ = from_float<T>(table[code] * scale); };
            if (at & 1) put(packed[at++ >> 1] & 15);
            for (; at + 2 <= stop; at += 2) {
                const int byte = packed[at >> 1];
                put(byte >> 4), put(byte & 15);
            }
            if (at < stop) put(packed[at++ >> 1] >> 4);
        };
        decode_up_to(std::min(end, ceil_div(first, kDecodeRun) * kDecodeRun));
        for (; at + kDecodeRun <= end; at += kDecodeRun) {
            Float values[kDecodeRun / kLanes];
            decoder.decode(packed + (at >> 1), scales.of_block(at >> scales.block_shift), values);
            for (const Float& vector : values) store(out, vector), out += kLanes;
        }
        decode_up_to(end);
    }
};

}  // namespace nybble
