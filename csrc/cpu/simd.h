// Vectors for the instruction set that this library is built for.
//
// Arithmetic and comparisons are the compiler's vector extensions. Each simd_*.h adds what those
// cannot say well:
//   Float, Int, Unsigned, kLanes, kRegisters
//   fma, sqrt, gather, any, load and store of Half, load_bytes, load_int8, store_bytes,
//   store_clamped_bytes (negative values as 0), store_nibbles
//   lookup           entries of a table of kTableSize words, by indices modulo that size; it is one
//                    instruction or few if kHasFastLookup
//   lookup_bytes     entries of a table of 256 floats, where there is a faster way than `gather`
//   NibbleDecoder    32 packed codes to floats, in order and exact
//   NibbleDot        sums of 64 packed codes times 64 activations, decoded in registers; the codes
//                    have one scale, or one for each half. A sum counts in `kUnit`s
//   ByteDot          exact sums of int8 weights times int8 activations
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "math/floats.h"
#include "math/lanes.h"

namespace nybble {

template <class Vector> inline Vector load_as(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector> inline void store_as(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

constexpr int kDecodeRun = 32;
constexpr int kDotRun = 64;

// Adding it leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

}  // namespace nybble

#if defined(NYBBLE_ISA_AVX512)
#include "cpu/simd_avx512.h"
#elif defined(NYBBLE_ISA_AVX2)
#include "cpu/simd_avx2.h"
#elif defined(NYBBLE_ISA_NEON)
#include "cpu/simd_neon.h"
#else
#include "cpu/simd_portable.h"
#endif

namespace nybble {

#if !defined(NYBBLE_ISA_AVX512) && !defined(NYBBLE_ISA_AVX2)
inline Float lookup_bytes(const float* table, const uint8_t* bytes) {
    return Float(gather(table, load_bytes(bytes)));
}
#endif

inline Float broadcast(float value) { return value - Float{}; }

inline Int lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_as<Int>(numbers);
}

template <> struct Lanes<Float> {
    using Bits = Unsigned;
    using Integer = Int;

    static Float of(float value) { return broadcast(value); }
    static Float fma(Float a, Float b, Float c) { return nybble::fma(a, b, c); }
    static Float sqrt(Float values) { return nybble::sqrt(values); }
    static Int truncate(Float values) { return __builtin_convertvector(values, Int); }
};

inline Float load(const float* from) { return load_as<Float>(from); }
inline void store(float* to, Float values) { store_as(to, values); }

inline Float load(const BFloat16* from) { return Float(load_words(from) << 16); }
inline void store(BFloat16* to, Float values) {
    const Unsigned bits = Unsigned(values);
    const Unsigned rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store_words(to, values != values ? Unsigned{} + 0x7fc0 : rounded);
}

// As integers, magnitudes order like floats, with NaN above infinity: a maximum keeps it.
inline Int magnitude_bits(Float values) { return Int(values) & kMagnitudeBits; }
inline Int max(Int first, Int second) { return first > second ? first : second; }
inline Int min(Int first, Int second) { return first < second ? first : second; }

template <class T> inline void to_floats(const T* from, int64_t count, float* to) {
    const int64_t whole = count - count % kLanes;
    for (int64_t i = 0; i < whole; i += kLanes) store(to + i, load(from + i));
    for (int64_t i = whole; i < count; ++i) to[i] = to_float(from[i]);
}

}  // namespace nybble
