// 8-bit fixed point for the 4-bit product, with AVX-512 VNNI. One instruction multiplies four
// values in each lane. It wants the weights unsigned, so they are raised by 128, and a sum starts
// from -128 times the sum of its inputs.
#pragma once

#include "cpu/decoder/streamed.h"

namespace nybble {

class Fixed8 {
public:
    static constexpr int kWeightUnit = 127, kInputUnit = 127;
    static constexpr int kWords = kDotRun / 4;  // of 32 bits, in a run

    explicit Fixed8(const float* levels) {
        const Int raised = Int(load(levels) * kWeightUnit + (kRounder + 128));
        entries_ = _mm512_broadcast_i32x4(_mm512_cvtepi32_epi8(__m512i(raised)));
    }

    // The first eight words meet the high nibbles of a packed word each, and the others the low
    // ones. Returns what a sum of the run's products starts from.
    static int32_t write_words(const float* x, const Normalizer& normalize, int32_t* words) {
        const auto ordered = NibbleDot::prepare(x);
        Unsigned bytes = {};
        for (int s = 0; s < 4; ++s)
            bytes |= (Unsigned(normalize(ordered.steps[s]) + kRounder) & 0xff) << 8 * s;
        store_as(words, bytes);
        Int sums = {};
        add_products(sums, Int(_mm512_set1_epi8(-128)), Int(bytes));
        return int32_t(reduce_add(Unsigned(-sums)));
    }

    // `codes` are one of a run's eight packed words, for an output in each lane.
    NYBBLE_INLINE void expand(Unsigned codes, int word, int32_t* panel) const {
        for (int low = 0; low < 2; ++low)
            store_as(panel + (8 * low + word) * kTileWidth,
                     _mm512_shuffle_epi8(entries_, __m512i(codes >> (4 - 4 * low) & 0x0f0f0f0f)));
    }

    static NYBBLE_INLINE void add_products(Int& sum, Int weights, Int x) {
        // With the intrinsic, GCC copies each sum to another register and back.
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
    }

private:
    __m512i entries_;
};

}  // namespace nybble
