// AVX-512 (F, BW, DQ, VL). The sixteen table values fit in one register. See simd.h.
#pragma once

#include <immintrin.h>

namespace nybble {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kTableSize = 16;
constexpr bool kHasFastLookup = true;
using Float = float __attribute__((vector_size(64)));
using Int = int32_t __attribute__((vector_size(64)));
using Unsigned = uint32_t __attribute__((vector_size(64)));

inline Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
inline Float sqrt(Float values) { return _mm512_sqrt_ps(values); }
inline float reduce_add(Float values) { return _mm512_reduce_add_ps(values); }
inline uint32_t reduce_add(Unsigned values) {
    const __m256i half = _mm256_add_epi32(_mm512_castsi512_si256(__m512i(values)),
                                          _mm512_extracti64x4_epi64(__m512i(values), 1));
    __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xb1)));
}
inline int32_t reduce_max(Int values) { return _mm512_reduce_max_epi32(__m512i(values)); }
inline bool any(Int bits) { return _mm512_test_epi32_mask(__m512i(bits), __m512i(bits)); }

inline Int gather(const void* table, Int indices) {
    return Int(_mm512_i32gather_epi32(__m512i(indices), table, 4));
}

// Eight permutes and seven blends take a fraction of a gather's time on AMD's cores.
template <int kSize> inline Float lookup_among(const float* table, Int bytes) {
    if constexpr (kSize == 2 * kLanes) {
        return _mm512_permutex2var_ps(load_as<Float>(table), __m512i(bytes),
                                      load_as<Float>(table + kLanes));
    } else {
        const Float low = lookup_among<kSize / 2>(table, bytes);
        const Float high = lookup_among<kSize / 2>(table + kSize / 2, bytes);
        return _mm512_mask_blend_ps(
            _mm512_test_epi32_mask(__m512i(bytes), _mm512_set1_epi32(kSize / 2)), low, high);
    }
}

inline Float lookup(Float table, Unsigned indices) {
    return _mm512_permutexvar_ps(__m512i(indices), table);
}
inline Float lookup(const void* table, Unsigned indices) {
    return lookup(load_as<Float>(table), indices);
}

inline Float load(const Half* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
inline void store(Half* to, Float values) {
    store_as(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline Unsigned load_words(const void* from) {
    return Unsigned(_mm512_cvtepu16_epi32(load_as<__m256i>(from)));
}
inline void store_words(void* to, Unsigned words) {
    store_as(to, _mm512_cvtepi32_epi16(__m512i(words)));
}

inline Int load_bytes(const uint8_t* from) {
    return Int(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
}
inline Float lookup_bytes(const float* table, const uint8_t* bytes) {
    return lookup_among<256>(table, load_bytes(bytes));
}
inline Int load_int8(const int8_t* from) {
    return Int(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
}
inline void store_bytes(uint8_t* to, Int values) {
    store_as(to, _mm512_cvtepi32_epi8(__m512i(values)));
}
inline void store_clamped_bytes(uint8_t* to, const Int (&values)[4]) {
    const Int order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const __m512i low = _mm512_packus_epi32(__m512i(values[0]), __m512i(values[1]));
    const __m512i high = _mm512_packus_epi32(__m512i(values[2]), __m512i(values[3]));
    store_as(to, _mm512_permutexvar_epi32(__m512i(order), _mm512_packus_epi16(low, high)));
}

inline void store_nibbles(uint8_t* to, Int codes) {
    const __m512i pairs =
        _mm512_slli_epi64(__m512i(codes), 4) | _mm512_srli_epi64(__m512i(codes), 32);
    store_as(to, _mm_cvtsi128_si64(_mm512_cvtepi64_epi8(pairs)));
}

class NibbleDecoder {
public:
    explicit NibbleDecoder(const float* table) : table_(load_as<Float>(table)) {}

    void decode(const uint8_t* packed, float scale, Float* out) const {
        const Unsigned shifts = {4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
        const Int word_of_lane = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
        const __m512i words = _mm512_castsi128_si512(load_as<__m128i>(packed));
        for (int half = 0; half < 2; ++half) {
            const __m512i spread =
                _mm512_permutexvar_epi32(__m512i(word_of_lane + 2 * half), words);
            out[half] = lookup(table_ * scale, Unsigned(spread) >> shifts);
        }
    }

private:
    Float table_;
};

// Both halves of a register hold the 32 packed bytes. Step `s` takes byte `s` of each word: its
// high nibble in the lower half, and its low nibble in the upper half.
class NibbleDot {
public:
    struct Weights {
        Float steps[4];
    };
    using Activations = Weights;
    static constexpr int kMaxBatch = 24, kMinOutputs = 1;
    static constexpr float kUnit = 1;

    explicit NibbleDot(const float* table) : table_(load_as<Float>(table)) {}

    static Activations prepare(const float* x) {
        const Int order = {0, 8, 16, 24, 32, 40, 48, 56, 1, 9, 17, 25, 33, 41, 49, 57};
        const auto pick = [](const float* values, Int indices) {
            return Float(_mm512_permutex2var_ps(load_as<Float>(values), __m512i(indices),
                                                load_as<Float>(values + kLanes)));
        };
        Activations prepared;
        for (int s = 0; s < 4; ++s)
            prepared.steps[s] = order < 32 ? pick(x, order + 2 * s) : pick(x + 32, order + 2 * s);
        return prepared;
    }

    template <int kScales> Weights decode(const uint8_t* packed, const float* scales) const {
        const Unsigned shifts = {4, 4, 4, 4, 4, 4, 4, 4, 0, 0, 0, 0, 0, 0, 0, 0};
        const Unsigned words = Unsigned(_mm512_broadcast_i64x4(load_as<__m256i>(packed)));
        Weights weights;
        for (int s = 0; s < 4; ++s) {
            const Unsigned codes = words >> (shifts + 8 * s);
            if constexpr (kScales == 1)
                weights.steps[s] = lookup(table_ * scales[0], codes);
            else
                weights.steps[s] =
                    lookup(table_, codes) * _mm512_mask_blend_ps(0xf0f0, _mm512_set1_ps(scales[0]),
                                                                 _mm512_set1_ps(scales[1]));
        }
        return weights;
    }

    static Float accumulate(const Weights& weights, const Activations& x, Float sum) {
        for (int s = 0; s < 4; ++s) sum = fma(weights.steps[s], x.steps[s], sum);
        return sum;
    }

private:
    Float table_;
};

#ifdef __AVX512VNNI__
// vpdpbusd wants one side unsigned, so the weights are raised by 128.
struct VnniDot {
    using Activation = int8_t;
    using Sum = Unsigned;
    static constexpr int kStep = 64, kWeightOffset = 128;

    static __m512i weights(const int8_t* from) {
        return load_as<__m512i>(from) ^ _mm512_set1_epi8(-128);
    }
    static Sum accumulate(__m512i weights, const Activation* x, Sum sum) {
        return Sum(_mm512_dpbusd_epi32(__m512i(sum), weights, load_as<__m512i>(x)));
    }
};
using ByteDot = VnniDot;
#else
// In 16 bits, because pmaddubsw saturates on the full range of int8.
struct WordDot {
    using Activation = int16_t;
    using Sum = Unsigned;
    static constexpr int kStep = 32, kWeightOffset = 0;

    static __m512i weights(const int8_t* from) {
        return _mm512_cvtepi8_epi16(load_as<__m256i>(from));
    }
    static Sum accumulate(__m512i weights, const Activation* x, Sum sum) {
        return sum + Sum(_mm512_madd_epi16(weights, load_as<__m512i>(x)));
    }
};
using ByteDot = WordDot;
#endif

}  // namespace nybble
