// What the matrix products share.
#pragma once

#include <type_traits>

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace nybble {

// Calls body(std::integral_constant<int, value>) for a value from 1 to kMax.
template <int kMax, class Body> void with_constant(int64_t value, const Body& body) {
    if constexpr (kMax > 1) {
        if (value < kMax) return with_constant<kMax - 1>(value, body);
    }
    body(std::integral_constant<int, kMax>{});
}

// Calls body(row, column) in a way that lets an array with these indices stay in registers.
template <int kRows, int kColumns, class Body> NYBBLE_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 8
        for (int column = 0; column < kColumns; ++column) body(row, column);
}

constexpr int kToL1 = 3, kToL2 = 2;

// The place may lie past the end of the buffer.
template <int kCache = kToL1> NYBBLE_INLINE void prefetch(const void* buffer, int64_t offset) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(buffer) + offset), 0, kCache);
}

// The bias as floats, or zeros if it is null.
inline const float* float_bias(const void* bias, NybbleDtype dtype, int64_t count) {
    if (bias && dtype == NYBBLE_FLOAT32) return static_cast<const float*>(bias);
    float* floats = scratch<float, struct Bias>(count);
    if (bias)
        with_dtype(dtype, [&](auto type) {
            to_floats(static_cast<const decltype(type)*>(bias), count, floats);
        });
    else
        std::fill_n(floats, count, 0.0f);
    return floats;
}

}  // namespace nybble
