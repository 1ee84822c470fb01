// Writing heads to a block's cache, and reading them. ops/decoder.py describes its layout.
#pragma once

#include <stdexcept>

#include "cpu/decoder/rows.h"

namespace nybble {

enum Side { kKeys, kValues };

inline void check_span(const NybbleAttention& a, const NybbleSpan& span) {
    if (span.start < 0 || span.start + span.count > a.capacity)
        throw std::out_of_range("the tokens do not fit the cache");
}

// Counts heads from the start of the cache.
inline int64_t slot_of(const NybbleAttention& a, int64_t row, int64_t key_head, int64_t place) {
    return (row * a.key_heads + key_head) * a.capacity + place;
}

inline void store_head(const NybbleAttention& a, Side side, int64_t slot, const float* head) {
    void* memory = side == kKeys ? a.keys : a.values;
    if (!a.scales) return write_floats(head, a.size, memory, a.dtype, slot * a.size);
    Int largest = {};
    each_vector(a.size, [&](int64_t i, auto n) {
        largest = max(largest, magnitude_bits(load(head + i, n)));
    });
    const float step = a.scales[2 * slot + side] = bit_cast<float>(reduce_max(largest)) / 127;
    for (int64_t i = 0; i < a.size; ++i) {
        const float code = step > 0 ? head[i] / step : 0;
        static_cast<int8_t*>(memory)[slot * a.size + i] =
            int8_t(bit_cast<int32_t>(code + kRounder));
    }
}

// Writes `count` heads as float32 rows of `width`, padded with zeros, and fetches those after them.
inline void read_heads(const NybbleAttention& a, Side side, int64_t slot, int64_t count,
                       int64_t width, float* out) {
    const auto read = [=, size = a.size, scales = a.scales](auto type) {
        const auto* head = static_cast<const decltype(type)*>(side == kKeys ? a.keys : a.values);
        head += slot * size;
        for (float* row = out; row < out + count * width; row += width, head += size) {
            for (size_t byte = 0; byte < size * sizeof(type); byte += 64)
                prefetch<kToL2>(head, count * size * sizeof(type) + byte);
            const float step = scales ? scales[2 * (slot + (row - out) / width) + side] : 1;
            each_vector(size, [&](int64_t i, auto n) { store(row + i, load(head + i, n) * step); });
            for (int64_t i = ceil_div(size, kLanes) * kLanes; i < width; i += kLanes)
                store(row + i, Float{});
        }
    };
    a.scales ? read(int8_t{}) : with_dtype(a.dtype, read);
}

// `heads` are one token's queries, keys and values. The queries stay there, rotated.
inline void rotate_and_store(const NybbleAttention& a, const Norming& norm, int64_t row,
                             int64_t place, float* heads) {
    const float *cosines = a.rotations + 2 * place * a.pairs, *sines = cosines + a.pairs;
    for (int64_t index = 0; index < a.heads + a.key_heads; ++index) {
        float *first = heads + index * a.size, *second = first + a.pairs;
        const NybbleFloats weight = index < a.heads ? a.query_norm : a.key_norm;
        if (weight.values) norm(first, a.size, weight, first);
        each_vector(a.pairs, [=](int64_t i, auto n) {
            const Float x = load(first + i, n), y = load(second + i, n);
            const Float cosine = load(cosines + i, n), sine = load(sines + i, n);
            store(first + i, x * cosine - y * sine, n);
            store(second + i, y * cosine + x * sine, n);
        });
        if (index < a.heads) continue;
        const int64_t slot = slot_of(a, row, index - a.heads, place);
        store_head(a, kKeys, slot, first);
        store_head(a, kValues, slot, first + a.key_heads * a.size);
    }
}

}  // namespace nybble
