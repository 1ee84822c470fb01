// The 4-bit product with many tokens on x86, in fixed point. Each 64 inputs of a token share a
// scale, as each 64 weights do. A panel of weights is decoded once for all tokens, with one output
// in each lane.
#pragma once

#include "cpu/decoder/fixed16.h"
#ifdef __AVX512VNNI__
#include "cpu/decoder/fixed8.h"
#endif

namespace nybble::panels {

#ifdef NYBBLE_ISA_AVX512
#define NYBBLE_X86(name) _mm512_##name
using Native = __m512i;

// 16 bytes from each fourth row.
inline Native load_pieces(const uint8_t* const* rows, int64_t at) {
    const auto piece = [&](int row) { return load_as<__m128i>(rows[row] + at); };
    const Native half = _mm512_inserti32x4(_mm512_castsi128_si512(piece(0)), piece(4), 1);
    return _mm512_inserti32x4(_mm512_inserti32x4(half, piece(8), 2), piece(12), 3);
}
#else
#define NYBBLE_X86(name) _mm256_##name
using Native = __m256i;

inline Native load_pieces(const uint8_t* const* rows, int64_t at) {
    return _mm256_set_m128i(load_as<__m128i>(rows[4] + at), load_as<__m128i>(rows[0] + at));
}
#endif

constexpr int kRunBytes = kDotRun / 2;

// A run of one token's inputs. The runs are stored as [runs, tokens].
template <class Form> struct Run {
    int32_t words[Form::kWords], start;
    float scale;
};

template <class Form>
void prepare_runs(const float* x, int64_t runs, int64_t tokens, Run<Form>* run) {
    for (; runs--; x += kDotRun, run += tokens) {
        const float absmax = absmax_of(x, kDotRun);
        run->scale = absmax * (1.0f / Form::kInputUnit / Form::kWeightUnit);
        run->start = Form::write_words(x, Normalizer(absmax, Form::kInputUnit), run->words);
    }
}

// Writes kLanes columns of a panel's run, [kWords, kTileWidth], from the rows' bytes at `at`.
template <class Form>
NYBBLE_INLINE void decode(const Form& table, const uint8_t* const* rows, int64_t at,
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
            table.expand(Unsigned(word % 2 ? NYBBLE_X86(unpackhi_epi64)(first, second)
                                           : NYBBLE_X86(unpacklo_epi64)(first, second)),
                         4 * half + word, panel);
        });
    });
}

template <int kTokens, class Form>
NYBBLE_INLINE void multiply_run(const int32_t* panel, const float* weight_scales,
                                const Run<Form>* x, float* sums) {
    Int whole[kTokens][kTileVectors];
    unrolled<kTokens, kTileVectors>([&](int t, int v) { whole[t][v] = Int{} + x[t].start; });
#pragma GCC unroll 2
    for (int k = 0; k < Form::kWords; ++k)
        unrolled<kTokens, kTileVectors>([&](int t, int v) {
            Form::add_products(whole[t][v], load_as<Int>(panel + k * kTileWidth + v * kLanes),
                               Int{} + x[t].words[k]);
        });
    unrolled<kTokens, kTileVectors>([&](int t, int v) {
        float* sum = sums + t * kTileWidth + v * kLanes;
        const Float scale = load(weight_scales + v * kLanes) * x[t].scale;
        store(sum, fma(__builtin_convertvector(whole[t][v], Float), scale, load(sum)));
    });
}

// Adds to sums[tokens, kTileWidth] the products of `count` rows, whose `scales` are [count, runs].
template <class Form>
void multiply_runs(const float* levels, const uint8_t* packed, const float* scales, int64_t count,
                   int64_t runs, const Run<Form>* x, int64_t all_tokens, int64_t tokens,
                   float* sums) {
    constexpr int kWords = Form::kWords;
    constexpr int kPanelRuns = 384 / kWords / kTileVectors;  // a panel stays in the L1 cache
    const Form table(levels);
    const uint8_t* rows[kTileWidth];
    for (int r = 0; r < kTileWidth; ++r)
        rows[r] = packed + std::min<int64_t>(r, count - 1) * runs * kRunBytes;
    // The next rows arrive little by little, while these are multiplied.
    const int64_t lines = ceil_div(kTileWidth * kRunBytes / 64, ceil_div(tokens, kTileRows));
    int64_t fetched = count * runs * kRunBytes;

    alignas(64) int32_t panel[kPanelRuns][kWords * kTileWidth];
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
                    const int64_t at = (first + run) * all_tokens + token;
                    multiply_run<batch()>(panel[run], panel_scales[run], x + at,
                                          sums + token * kTileWidth);
                }
            });
        }
    }
}

}  // namespace nybble::panels
