// Products of 16-bit integers, of which each lane of an `Int` holds two.
#pragma once

#include "cpu/simd.h"

namespace nybble {

using Shorts = int16_t __attribute__((vector_size(sizeof(Int))));

// Adds both products of each lane. With intrinsics alone, GCC copies each sum to another register
// and back.
NYBBLE_INLINE void add_short_products(Int& sum, Int first, Int second) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(first), "v"(second));
#elif defined(NYBBLE_ISA_AVX512)
    const __m512i products = _mm512_madd_epi16(__m512i(first), __m512i(second));
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
#elif defined(NYBBLE_ISA_AVX2)
    const __m256i products = _mm256_madd_epi16(__m256i(first), __m256i(second));
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
#elif defined(NYBBLE_ISA_NEON)
    const int16x8_t a = int16x8_t(first), b = int16x8_t(second);
    const Int low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
    sum = Int(Unsigned(sum) + Unsigned(vpaddq_s32(low, vmull_high_s16(a, b))));
#elif defined(__SSE2__)
    sum = Int(Unsigned(sum) + Unsigned(__builtin_ia32_pmaddwd128(Shorts(first), Shorts(second))));
#else
    const auto low = [](Int pairs) { return Int(Unsigned(pairs) << 16) >> 16; };
    sum = Int(Unsigned(sum) + Unsigned(low(first) * low(second)) +
              Unsigned((first >> 16) * (second >> 16)));
#endif
}

}  // namespace nybble
