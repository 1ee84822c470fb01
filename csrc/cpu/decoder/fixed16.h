// 16-bit fixed point for the 4-bit product, on x86. One instruction multiplies a pair of values in
// each lane, which is up to twice the rate of float32. The inputs have 13 bits.
#pragma once

#include "cpu/decoder/streamed.h"
#include "cpu/shorts.h"

namespace nybble {

class Fixed16 {
public:
    // A multiple of 192 holds FP4 exactly. The sum of a run's products must fit 32 bits.
    static constexpr int kWeightUnit = 6144, kInputUnit = INT32_MAX / kDotRun / kWeightUnit;
    static constexpr int kWords = kDotRun / 2;  // of 32 bits, in a run

    explicit Fixed16(const float* levels) {
        for (int i = 0; i < 32; ++i)
            entries_[i] = int16_t(std::lrint(levels[i % 16] * kWeightUnit));
    }

    // `codes` are one of a run's eight packed words, for an output in each lane.
    NYBBLE_INLINE void expand(Unsigned codes, int word, int32_t* panel) const {
        // `write_words` takes its eights from two vectors in turn.
        const int place = kLanes == 16 ? word / 4 * 4 + word % 2 * 2 + word % 4 / 2 : word;
        Int values[4];
        look_up(codes, values);
        for (int s = 0; s < 4; ++s) store_as(panel + (4 * place + (s ^ 1)) * kTileWidth, values[s]);
    }

    // Of each eight values, the first four pair with the last four, as in the packed words. Returns
    // what a sum of the run's products starts from.
    static int32_t write_words(const float* x, const Normalizer& normalize, int32_t* words) {
        const Int is_first = (lane_numbers() & 4) == 0;
        for (int i = 0; i < kWords; i += kLanes, x += 2 * kLanes) {
            const auto fixed = [&](const float* from) {
                const Float values = is_first ? load(from) : load(from + kLanes - 4);
                return Unsigned(normalize(values) + kRounder);
            };
            store_as(words + i, (fixed(x) & 0xffff) | fixed(x + 4) << 16);
        }
        return 0;
    }

    static NYBBLE_INLINE void add_products(Int& sum, Int weights, Int x) {
        add_short_products(sum, weights, x);
    }

private:
    // out[s] has the entry for nibble `s` of each 16 bits.
    NYBBLE_INLINE void look_up(Unsigned codes, Int* out) const {
#ifdef NYBBLE_ISA_AVX512
        for (int s = 0; s < 4; ++s)
            out[s] =
                Int(_mm512_permutexvar_epi16(__m512i(codes >> 4 * s), load_as<__m512i>(entries_)));
#else
        const __m256i low_bytes = _mm256_set1_epi16(0xff), entries = load_as<__m256i>(entries_);
        const auto plane = [](__m256i words) {
            return _mm256_permute4x64_epi64(_mm256_packus_epi16(words, words), 0x88);
        };
        for (int s = 0; s < 2; ++s) {
            const __m256i nibbles = __m256i(codes >> 4 * s & 0x0f0f0f0f);
            const __m256i low = _mm256_shuffle_epi8(plane(entries & low_bytes), nibbles);
            const __m256i high = _mm256_shuffle_epi8(plane(_mm256_srli_epi16(entries, 8)), nibbles);
            out[s] = Int((low & low_bytes) | _mm256_slli_epi16(high, 8));
            out[s + 2] = Int(_mm256_srli_epi16(low, 8) | (high & ~low_bytes));
        }
#endif
    }

    int16_t entries_[32];
};

}  // namespace nybble
