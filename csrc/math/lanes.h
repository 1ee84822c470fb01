// What lets a formula serve both a float and a vector of floats.
#pragma once

#include <cmath>
#include <cstdint>

#include "math/floats.h"

#define NYBBLE_INLINE inline __attribute__((always_inline))

namespace nybble {

// cpu/simd.h specializes this for its vectors.
template <class V> struct Lanes;

template <> struct Lanes<float> {
    using Bits = uint32_t;
    using Integer = int32_t;

    static float of(float value) { return value; }
    static float fma(float a, float b, float c) { return std::fma(a, b, c); }
    static float sqrt(float value) { return std::sqrt(value); }
    static Integer truncate(float value) { return Integer(value); }
};

// These two give `second` if either is NaN.
template <class V> inline V min_of(V first, V second) { return first < second ? first : second; }
template <class V> inline V max_of(V first, V second) { return first > second ? first : second; }

// For two values of which both or neither is NaN. A GPU does this in one instruction.
template <class V> inline V least_of(V first, V second) { return min_of(first, second); }
#ifdef __SYCL_DEVICE_ONLY__
inline float least_of(float first, float second) { return __builtin_fminf(first, second); }
#endif

template <class V> inline V keep_bits(V value, uint32_t mask) {
    using Bits = typename Lanes<V>::Bits;
    return bit_cast<V>(Bits(bit_cast<Bits>(value) & mask));
}

template <class V> inline V abs_of(V value) { return keep_bits(value, kMagnitudeBits); }

template <class V> inline V with_sign_of(V magnitude, V source) {
    using Bits = typename Lanes<V>::Bits;
    return bit_cast<V>(Bits(bit_cast<Bits>(magnitude) | (bit_cast<Bits>(source) & 0x80000000u)));
}

}  // namespace nybble
