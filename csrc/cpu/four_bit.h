// Reading any stretch of a packed 4-bit tensor.
#pragma once

#include "cpu/products.h"
#include "math/scales.h"

namespace nybble {

template <class T>
NYBBLE_INLINE void decode_run(const NibbleDecoder& decoder, const uint8_t* packed, float scale,
                              T* out) {
    Float values[kDecodeRun / kLanes];
    decoder.decode(packed, scale, values);
    for (const Float& vector : values) store(out, vector), out += kLanes;
}

struct PackedTensor {
    const uint8_t* packed;
    Scales scales;
    const float* table;

    // Asks the L2 cache for what `decode` will read. The values may lie past the tensor's end.
    NYBBLE_INLINE void fetch(int64_t first, int64_t count) const {
        const auto fetch_bytes = [](const void* buffer, int64_t from, int64_t last) {
            for (; from < last; from += 64) prefetch<kToL2>(buffer, from);
            prefetch<kToL2>(buffer, last);
        };
        const int64_t last = first + count - 1, size = scales.nested() ? 1 : sizeof(float);
        fetch_bytes(packed, first >> 1, last >> 1);
        fetch_bytes(scales.absmax, (first >> scales.block_shift) * size,
                    (last >> scales.block_shift) * size);
    }

    // Decodes the values [first, first + count) of the flattened tensor.
    template <class Decoder, class T>
    void decode(const Decoder& decoder, int64_t first, int64_t count, T* out) const {
        const int64_t end = first + count;
        int64_t at = first;
        // An aligned run lies within one block.
        const auto decode_up_to = [&](int64_t stop) {
            if (at == stop) return;
            const float scale = scales.of_block(at >> scales.block_shift);
            const auto put = [&](int code) { store_as(out++, from_float<T>(table[code] * scale)); };
            if (at & 1) put(packed[at++ >> 1] & 15);
            for (; at + 2 <= stop; at += 2) {
                const int byte = packed[at >> 1];
                put(byte >> 4), put(byte & 15);
            }
            if (at < stop) put(packed[at++ >> 1] >> 4);
        };
        decode_up_to(std::min(end, ceil_div(first, kDecodeRun) * kDecodeRun));
        // Copies, which no store can alias.
        const auto decode_runs = [&, decoder, packed = packed,
                                  shift = scales.block_shift](auto scale_of) {
            for (; at + kDecodeRun <= end; at += kDecodeRun, out += kDecodeRun)
                decode_run(decoder, packed + (at >> 1), scale_of(at >> shift), out);
        };
        if (scales.nested())
            decode_runs([copy = scales](int64_t block) { return copy.decoded(block); });
        else
            decode_runs([copy = scales](int64_t block) { return copy.plain(block); });
        decode_up_to(end);
    }
};

}  // namespace nybble
