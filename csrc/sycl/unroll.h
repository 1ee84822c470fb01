// Unrolled loops, for arrays that must live in registers.
//
// `#pragma unroll` reaches SPIR-V as a hint only. The CPU device acts on it after it has put such
// arrays in memory, which makes a kernel ten times slower.
#pragma once

#include <utility>

#include "math/lanes.h"

namespace nybble {

template <class Body, int... kIndices>
NYBBLE_INLINE void unroll(const Body& body, std::integer_sequence<int, kIndices...>) {
    [[clang::always_inline]] (body(kIndices), ...);
}

// Calls body(0) to body(N - 1).
template <int N, class Body> NYBBLE_INLINE void unroll(const Body& body) {
    unroll(body, std::make_integer_sequence<int, N>{});
}

}  // namespace nybble
