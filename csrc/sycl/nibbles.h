// Decoding 4-bit codes.
#pragma once

#include "sycl/lane_table.h"

namespace nybble {

inline Pack<float, 16> values_of(const NybbleTable4& table) {
    return bit_cast<Pack<float, 16>>(table.values);
}

// The table's values for up to four packed bytes. The even element is in the high nibble.
template <int kBytes>
Pack<float, 2 * kBytes> decode_nibbles(const LaneTable<float>& table, uint32_t bytes) {
    Pack<float, 2 * kBytes> values;
    unroll<2 * kBytes>([&](int i) { values[i] = table[bytes >> 4 * (i ^ 1)]; });
    return values;
}

}  // namespace nybble
