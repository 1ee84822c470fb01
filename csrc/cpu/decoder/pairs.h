// The 4-bit product with many tokens on x86, in 16-bit fixed point. One instruction multiplies a
// pair of values in each lane, which is up to twice the rate of float32.
//
// Each 64 inputs of a token share a scale, as each 64 weights do, and have 13 bits. A panel of
// weights is decoded once for all tokens, with one output in each lane.
#pragma once

#include "cpu/decoder/streamed.h"

namespace nybble::pairs {

#ifdef NYBBLE_ISA_AVX512
#define NYBBLE_X86(name) _mm512_##name
using Native = __m512i;

// 16 bytes from each fourth row.
inline Native load_pieces(const uint8_t* const* rows, int64_t at) {
    const auto piece = [&](int row) { return load_as<__m128i>(rows[row] + at); };
    const Native half = _mm512_inserti32x4(_mm512_castsi128_si512(piece(0)), piece(4), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(half, piece(8), 2), piece(12), 3);
}

// out[s] has the table's entry for nibble `s` of each 16 bits. The table is there twice.
inline void look_up(const int16_t* table, Native codes, Native* out) {
    for (int s = 0; s < 4; ++s)
        out[s] = _mm512_permutexvar_epi16(Native(Unsigned(codes) >> 4 * s), load_as<Native>(table));
}
#else
#define NYBBLE_X86(name) _mm256_##name
using Native = __m256i;

inline Native load_pieces(const uint8_t* const* rows, int64_t at) {
    return _mm256_set_m128i(load_as<__m128i>(rows[4] + at), load_as<__m128i>(rows[0] + at));
}

inline void look_up(const int16_t* table, Native codes, Native* out) {
    const Native low_bytes = _mm256_set1_epi16(0xff), entries = load_as<Native>(table);
    const auto plane = [](Native words) {
        return _mm256_permute4x64_epi64(_mm256_packus_epi16(words, words), 0x88);
    };
    for (int s = 0; s < 2; ++s) {
        const Native nibbles = Native(Unsigned(codes) >> 4 * s & 0x0f0f0f0f);
        const Native low = _mm256_shuffle_epi8(plane(entries & low_bytes), nibbles);
        const Native high = _mm256_shuffle_epi8(plane(_mm256_srli_epi16(entries, 8)), nibbles);
        out[s] = (low & low_bytes) | _mm256_slli_epi16(high, 8);
        out[s + 2] = _mm256_srli_epi16(low, 8) | (high & ~low_bytes);
    }
}
#endif

NYBBLE_INLINE void add_products(Int& sum, Int weights, Int x) {
#ifdef __AVX512VNNI__
    // With the intrinsic, GCC copies each sum to another register and back.
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
#else
    const Int products = Int(NYBBLE_X86(madd_epi16)(Native(weights), Native(x)));
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
#endif
}

// A multiple of 192 holds FP4 exactly. The sum of a run's products must fit 32 bits.
constexpr int kWeightUnit = 6144, kInputUnit = INT32_MAX / kDotRun / kWeightUnit;
constexpr int kPairs = kDotRun / 2, kRunBytes = kDotRun / 2;
constexpr int kPanelRuns = 12 / kTileVectors;  // a panel stays in the L1 cache

// Of each eight values, the first four pair with the last four, as in the packed words.
struct Inputs {
    int32_t* words;  // [runs, tokens, kPairs]
    float* scales;   // [runs, tokens]
    int64_t tokens;

    void prepare(const float* x, int64_t runs, int64_t token) const {
        const Int is_first = (lane_numbers() & 4) == 0;
        for (int64_t at = token; at < runs * tokens; at += tokens) {
            const float absmax = absmax_of(x, kDotRun);
            const Normalizer normalize(absmax, kInputUnit);
            scales[at] = absmax * (1.0f / kInputUnit / kWeightUnit);
            for (int i = 0; i < kPairs; i += kLanes, x += 2 * kLanes) {
                const auto fixed = [&](const float* from) {
                    const Float values = is_first ? load(from) : load(from + kLanes - 4);
                    return Unsigned(normalize(values) + kRounder);
                };
                store_as(words + at * kPairs + i, (fixed(x) & 0xffff) | fixed(x + 4) << 16);
            }
        }
    }
};

// Writes kLanes columns of a panel's run, [kPairs, kTileWidth], from the rows' bytes at `at`.
NYBBLE_INLINE void decode(const int16_t* table, const uint8_t* const* rows, int64_t at,
                          int32_t* panel) {
    unrolled<2, 1>([&](int half, int) {
        Native pieces[4], mixed[4];
        for (int r = 0; r < 4; ++r) pieces[r] = load_pieces(rows + r, at + 16 * half);
        for (int r : {0, 2}) {
            mixed[r] = NYBBLE_X86(unpacklo_epi32)(pieces[r], pieces[r + 1]);
            mixed[r + 1] = NYBBLE_X86(unpackhi_epi32)(pieces[r], pieces[r + 1]);
        }
        unrolled<4, 1>([&](int word, int) {
            const Native first = mixed[word / 2], second = mixed[word / 2 + 2];
            Native values[4];
            look_up(table,
                    word % 2 ? NYBBLE_X86(unpackhi_epi64)(first, second)
                             : NYBBLE_X86(unpacklo_epi64)(first, second),
                    values);
            // `Inputs::prepare` takes its eights from two vectors in turn.
            const int place = 4 * half + (kLanes == 16 ? word % 2 * 2 + word / 2 : word);
            for (int s = 0; s < 4; ++s)
                store_as(panel + (4 * place + (s ^ 1)) * kTileWidth, values[s]);
        });
    });
}

template <int kTokens>
NYBBLE_INLINE void multiply_run(const int32_t* panel, const float* weight_scales, const int32_t* x,
                                const float* x_scales, float* sums) {
    Int whole[kTokens][kTileVectors] = {};
#pragma GCC unroll 2
    for (int k = 0; k < kPairs; ++k)
        unrolled<kTokens, kTileVectors>([&](int t, int v) {
            add_products(whole[t][v], load_as<Int>(panel + k * kTileWidth + v * kLanes),
                         Int{} + x[t * kPairs + k]);
        });
    unrolled<kTokens, kTileVectors>([&](int t, int v) {
        float* sum = sums + t * kTileWidth + v * kLanes;
        const Float scale = load(weight_scales + v * kLanes) * x_scales[t];
        store(sum, fma(__builtin_convertvector(whole[t][v], Float), scale, load(sum)));
    });
}

// Adds to sums[tokens, kTileWidth] the products of `count` rows, whose `scales` are [count, runs].
inline void multiply(const float* levels, const uint8_t* packed, const float* scales, int64_t count,
                     int64_t runs, const Inputs& x, int64_t first_token, int64_t tokens,
                     float* sums) {
    int16_t table[32];
    for (int i = 0; i < 32; ++i) table[i] = int16_t(std::lrint(levels[i % 16] * kWeightUnit));
    const uint8_t* rows[kTileWidth];
    for (int r = 0; r < kTileWidth; ++r)
        rows[r] = packed + std::min<int64_t>(r, count - 1) * runs * kRunBytes;
    // The next rows arrive little by little, while these are multiplied.
    const int64_t lines = ceil_div(kTileWidth * kRunBytes / 64, ceil_div(tokens, kTileRows));
    int64_t fetched = count * runs * kRunBytes;

    alignas(64) int32_t panel[kPanelRuns][kPairs * kTileWidth];
    alignas(64) float panel_scales[kPanelRuns][kTileWidth] = {};
    for (int64_t first = 0; first < runs; first += kPanelRuns) {
        const int64_t depth = std::min<int64_t>(kPanelRuns, runs - first);
        for (int64_t run = 0; run < depth; ++run) {
            for (int r = 0; r < count; ++r) panel_scales[run][r] = scales[r * runs + first + run];
            for (int r = 0; r < kTileWidth; r += kLanes)
                decode(table, rows + r, (first + run) * kRunBytes, panel[run] + r);
        }
        for (int64_t token = 0; token < tokens; token += kTileRows) {
            with_constant<kTileRows>(tokens - token, [&](auto batch) {
                for (int64_t run = 0; run < depth; ++run) {
                    for (int64_t i = 0; i < lines; ++i, fetched += 64)
                        prefetch<kToL2>(packed, fetched);
                    const int64_t at = (first + run) * x.tokens + first_token + token;
                    multiply_run<batch()>(panel[run], panel_scales[run], x.words + at * kPairs,
                                          x.scales + at, sums + token * kTileWidth);
                }
            });
        }
    }
}

}  // namespace nybble::pairs
