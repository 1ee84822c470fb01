// AVX2 with FMA and F16C. See simd.h.
#pragma once

#include <immintrin.h>

#include <cmath>

namespace nybble {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kTableSize = 8;
constexpr bool kHasFastLookup = true;
using Float = float __attribute__((vector_size(32)));
using Int = int32_t __attribute__((vector_size(32)));
using Unsigned = uint32_t __attribute__((vector_size(32)));

inline Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
inline Float sqrt(Float values) { return _mm256_sqrt_ps(values); }
inline bool any(Int bits) { return !_mm256_testz_si256(__m256i(bits), __m256i(bits)); }

inline float reduce_add(Float values) {
    __m128 sum = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

inline __m128i low_half(__m256i values) { return _mm256_castsi256_si128(values); }
inline __m128i high_half(__m256i values) { return _mm256_extracti128_si256(values, 1); }

inline uint32_t reduce_add(Unsigned values) {
    __m128i sum = _mm_add_epi32(low_half(__m256i(values)), high_half(__m256i(values)));
    sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xb1)));
}

inline int32_t reduce_max(Int values) {
    __m128i most = _mm_max_epi32(low_half(__m256i(values)), high_half(__m256i(values)));
    most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xb1)));
}

inline Int gather(const void* table, Int indices) {
    return Int(_mm256_i32gather_epi32(static_cast<const int*>(table), __m256i(indices), 4));
}

// Eight loads take a fraction of a gather's time on AMD's cores.
inline Float lookup_bytes(const float* table, const uint8_t* bytes) {
    const auto at = [&](int lane) { return _mm256_broadcast_ss(table + bytes[lane]); };
    const auto two = [&](int lane) { return _mm256_blend_ps(at(lane), at(lane + 1), 0xaa); };
    const auto four = [&](int lane) { return _mm256_blend_ps(two(lane), two(lane + 2), 0xcc); };
    return _mm256_blend_ps(four(0), four(4), 0xf0);
}

inline Float lookup(const void* table, Unsigned indices) {
    return _mm256_permutevar8x32_ps(load_as<Float>(table), __m256i(indices));
}

inline Float load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
inline void store(Half* to, Float values) {
    store_as(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline __m128i narrow(__m256i words) { return _mm_packus_epi32(low_half(words), high_half(words)); }

inline Unsigned load_words(const void* from) {
    return Unsigned(_mm256_cvtepu16_epi32(load_as<__m128i>(from)));
}
inline void store_words(void* to, Unsigned words) { store_as(to, narrow(__m256i(words))); }

inline Int load_bytes(const uint8_t* from) {
    return Int(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
}
inline Int load_int8(const int8_t* from) {
    return Int(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
}
inline void store_bytes(uint8_t* to, Int values) {
    const __m128i words = narrow(__m256i(values & 0xff));
    store_as(to, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
}
inline void store_clamped_bytes(uint8_t* to, const Int (&values)[4]) {
    const Int order = {0, 4, 1, 5, 2, 6, 3, 7};
    const __m256i low = _mm256_packus_epi32(__m256i(values[0]), __m256i(values[1]));
    const __m256i high = _mm256_packus_epi32(__m256i(values[2]), __m256i(values[3]));
    store_as(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), __m256i(order)));
}

inline void store_nibbles(uint8_t* to, Int codes) {
    const __m128i pairs = _mm_madd_epi16(narrow(__m256i(codes)), _mm_set1_epi32(0x10010));
    store_as(to, _mm_cvtsi128_si32(_mm_shuffle_epi8(pairs, _mm_set1_epi32(0x0c080400))));
}

class NibbleDecoder {
public:
    explicit NibbleDecoder(const float* table)
        : low_(load_as<Float>(table)), high_(load_as<Float>(table + 8)) {}

    void decode(const uint8_t* packed, float scale, Float* out) const {
        const Unsigned shifts = {4, 0, 12, 8, 20, 16, 28, 24};
        for (int word = 0; word < 4; ++word) {
            const Unsigned bits = Unsigned{} + load_as<uint32_t>(packed + 4 * word);
            const Unsigned codes = bits >> shifts;
            out[word] = _mm256_blendv_ps(_mm256_permutevar8x32_ps(low_ * scale, __m256i(codes)),
                                         _mm256_permutevar8x32_ps(high_ * scale, __m256i(codes)),
                                         Float(codes << 28));
        }
    }

private:
    Float low_, high_;
};

// AVX2 has no sixteen-entry float permute, so this works in 16-bit fixed point: the table is two
// byte planes for pshufb, and pmaddwd multiplies. A lane sums eight products, and the eight
// activations of a lane share a scale, so an outlier costs only its neighbours any precision.
class NibbleDot {
public:
    // A multiple of 192 holds FP4 exactly, and this one holds each NF4 value to 1e-4 of itself.
    static constexpr int kWeightUnit = 19200;
    static constexpr int kActivationUnit = INT32_MAX / 8 / kWeightUnit;

    struct Weights {
        __m256i steps[4];
        Float scale;
    };
    using Activations = Weights;
    static constexpr int kMaxBatch = 16;
    // A lone output may be a near cancellation, which fixed point would get wrong by more.
    static constexpr int kMinOutputs = 16;
    // What one of a sum is worth. In the scales, this factor would make small ones subnormal.
    static constexpr float kUnit = 1.0f / kActivationUnit / kWeightUnit;

    explicit NibbleDot(const float* table) {
        uint8_t planes[2][16];
        for (int code = 0; code < 16; ++code) {
            const auto fixed = uint16_t(std::lrint(table[code] * kWeightUnit));
            planes[0][code] = uint8_t(fixed);
            planes[1][code] = uint8_t(fixed >> 8);
        }
        low_plane_ = _mm256_broadcastsi128_si256(load_as<__m128i>(planes[0]));
        high_plane_ = _mm256_broadcastsi128_si256(load_as<__m128i>(planes[1]));
    }

    static Activations prepare(const float* x) {
        // Where `decode` puts things: a lane's eight values are two runs of four, 16 apart.
        Float values[2][4];
        Int largest = {};
        for (int run = 0; run < 2; ++run) {
            load_fours(x + 16 * run, values[run]);
            for (const Float& value : values[run])
                largest =
                    Int(_mm256_max_epi32(__m256i(largest), __m256i(Int(value) & kMagnitudeBits)));
        }
        const Float divisor = largest == 0 ? Float{} + 1.0f : Float(largest);
        const auto fixed = [&](Float value) {
            return Unsigned(_mm256_cvtps_epi32(value / divisor * float(kActivationUnit)));
        };
        Activations prepared;
        for (int s = 0; s < 4; ++s) {
            const Float* pair = values[s % 2] + s / 2;
            prepared.steps[s] = __m256i((fixed(pair[0]) & 0xffff) | fixed(pair[2]) << 16);
        }
        prepared.scale = Float(largest);
        return prepared;
    }

    // steps[2 * n + k] has the high (n = 0) or low nibbles of bytes 8k to 8k + 7 of each half.
    NYBBLE_INLINE void look_up(__m256i bytes, __m256i* steps) const {
        const __m256i nibble = _mm256_set1_epi8(15);
        const __m256i codes[2] = {_mm256_srli_epi16(bytes, 4) & nibble, bytes & nibble};
        for (int odd = 0; odd < 2; ++odd) {
            const __m256i low = _mm256_shuffle_epi8(low_plane_, codes[odd]);
            const __m256i high = _mm256_shuffle_epi8(high_plane_, codes[odd]);
            steps[2 * odd] = _mm256_unpacklo_epi8(low, high);
            steps[2 * odd + 1] = _mm256_unpackhi_epi8(low, high);
        }
    }

    template <int kScales> Weights decode(const uint8_t* packed, const float* scales) const {
        Weights weights;
        // GCC would repeat or spill a plain load, at a tenth of the time of batch 1.
        look_up(_mm256_lddqu_si256(reinterpret_cast<const __m256i*>(packed)), weights.steps);
        weights.scale = _mm256_set1_ps(scales[0]);
        if constexpr (kScales == 2)
            weights.scale = _mm256_blend_ps(weights.scale, _mm256_set1_ps(scales[1]), 0xf0);
        return weights;
    }

    static Float accumulate(const Weights& weights, const Activations& x, Float sum) {
        Int products = {};
        for (int s = 0; s < 4; ++s)
            products += Int(_mm256_madd_epi16(weights.steps[s], x.steps[s]));
        return fma(_mm256_cvtepi32_ps(__m256i(products)), weights.scale * x.scale, sum);
    }

private:
    // out[j] takes value j of the fours that begin at 0, 4, 8, 12, 32, 36, 40 and 44.
    static void load_fours(const float* x, Float* out) {
        Float fours[4];
        for (int i = 0; i < 4; ++i)
            fours[i] = _mm256_set_m128(_mm_loadu_ps(x + 32 + 4 * i), _mm_loadu_ps(x + 4 * i));
        const Float halves[2][2] = {
            {_mm256_unpacklo_ps(fours[0], fours[1]), _mm256_unpacklo_ps(fours[2], fours[3])},
            {_mm256_unpackhi_ps(fours[0], fours[1]), _mm256_unpackhi_ps(fours[2], fours[3])}};
        for (int h = 0; h < 2; ++h) {
            out[2 * h] = _mm256_shuffle_ps(halves[h][0], halves[h][1], 0x44);
            out[2 * h + 1] = _mm256_shuffle_ps(halves[h][0], halves[h][1], 0xee);
        }
    }

    __m256i low_plane_, high_plane_;
};

// In 16 bits, because pmaddubsw saturates on the full range of int8.
struct ByteDot {
    using Activation = int16_t;
    using Sum = Unsigned;
    static constexpr int kStep = 16, kWeightOffset = 0;

    static __m256i weights(const int8_t* from) {
        return _mm256_cvtepi8_epi16(load_as<__m128i>(from));
    }
    static Sum accumulate(__m256i weights, const Activation* x, Sum sum) {
        return sum + Sum(_mm256_madd_epi16(weights, load_as<__m256i>(x)));
    }
};

}  // namespace nybble
