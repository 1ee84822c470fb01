// Encoding and decoding single values.
#pragma once

#include <cstdint>

namespace nybble {

constexpr int kCodeSize = 256;

// The even element is in the high nibble.
inline int nibble_at(const uint8_t* packed, int64_t index) {
    return index & 1 ? packed[index >> 1] & 15 : packed[index >> 1] >> 4;
}

// A 256-entry code in ascending order. Equal entries keep their order.
struct SortedCode {
    float entries[kCodeSize];
    uint8_t code_of_rank[kCodeSize];

    // Adding zero turns -0 into +0, so that thresholds also order as their bit patterns do.
    float threshold(int rank) const { return (entries[rank] + entries[rank + 1]) * 0.5f + 0.0f; }

    // Ties go to the lower entry.
    uint8_t nearest(float value) const {
        int rank = 0;
        for (int step = kCodeSize / 2; step; step /= 2)
            rank += threshold(rank + step - 1) < value ? step : 0;
        return code_of_rank[rank];
    }

    // One of the two neighbours, such that the mean over uniform draws in [0, 1) is `value`.
    uint8_t stochastic(float value, float draw) const {
        int rank = 0;
        for (int step = kCodeSize / 2; step; step /= 2)
            rank += entries[rank + step] < value ? step : 0;
        rank -= rank == kCodeSize - 1;
        const float low = entries[rank], high = entries[rank + 1];
        return code_of_rank[rank + (draw * (high - low) < value - low)];
    }
};

}  // namespace nybble
