// Block scales: how values are brought into [-1, 1], and how stored scales are read.
#pragma once

#include <cstdint>

namespace nybble {

inline int log2_of(int64_t power_of_two) {
    return power_of_two ? __builtin_ctzll(power_of_two) : 0;
}

inline int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Multiplies by unit / absmax. The reciprocal of a subnormal overflows, so a tiny block is first
// scaled up, which is exact.
struct Normalizer {
    float boost, reciprocal;

    explicit Normalizer(float absmax, float unit = 1.0f)
        : boost(absmax < 0x1p-64f ? 0x1p64f : 1.0f),
          reciprocal(absmax == 0 ? 0.0f : unit / (absmax * boost)) {}

    template <class Value> Value operator()(Value value) const {
        return value * boost * reciprocal;
    }
};

struct Scales {
    const void* absmax;
    const float* nested_absmax;
    const float* nested_code;
    const float* nested_offset;
    int block_shift, group_shift;

    Scales(const void* absmax, int64_t blocksize, const float* nested_absmax,
           const float* nested_code, const float* nested_offset, int64_t nested_blocksize)
        : absmax(absmax), nested_absmax(nested_absmax), nested_code(nested_code),
          nested_offset(nested_offset), block_shift(log2_of(blocksize)),
          group_shift(log2_of(nested_blocksize)) {}

    bool nested() const { return nested_absmax != nullptr; }

    float of_block(int64_t block) const { return nested() ? decoded(block) : plain(block); }

    float plain(int64_t block) const { return static_cast<const float*>(absmax)[block]; }

    float decoded(int64_t block) const {
        const float unit = nested_code[static_cast<const uint8_t*>(absmax)[block]];
        return unit * nested_absmax[block >> group_shift] + *nested_offset;
    }
};

}  // namespace nybble

// The parameters by which nybble.h passes block scales, and the Scales that they describe.
#define NYBBLE_SCALES                                                                              \
    const void *absmax, int64_t blocksize, const float *nested_absmax, const float *nested_code,   \
        const float *nested_offset, int64_t nested_blocksize
#define NYBBLE_SCALES_OF_PARAMETERS                                                                \
    nybble::Scales(absmax, blocksize, nested_absmax, nested_code, nested_offset, nested_blocksize)
