// AVX2's adder for four_bit_rows.h, in the 16-bit fixed point of its NibbleDot. A lane holds one
// output of two stored rows. Their scales go into x, and eight rows share the unit of the result.
#pragma once

#include "cpu/four_bit_rows.h"

namespace nybble::rows {

class InFixedPoint {
public:
    using Form = SingleFloats;
    static constexpr int kWidth = kDotRun, kMaxBatch = NibbleDot::kMaxBatch;
    static constexpr float kUnit = NibbleDot::kUnit;
    static int place_of(int j) {
        return (j / 16 % 2 * 4 + j % 2 * 2 + j / 8 % 2) * kLanes + j / 32 * 4 + j / 2 % 4;
    }

    explicit InFixedPoint(const float* table) : dot_(table) {}

    void add(const Strip& strip, const float* x, int64_t batch, float* sums) const {
        const int64_t blocks = strip.tiles >> strip.shift;
        for (int64_t first = 0; first < blocks; first += kLanes) {
            const int64_t end = std::min(first + kLanes, blocks);
            Factors factors[kMaxBatch][kGroups];
            prepare(strip, first, end, x, batch, factors);
            for (int64_t tile = first << strip.shift; tile < end << strip.shift; ++tile) {
                Weights weights;
                decode(dot_, strip, tile, weights);
                for (int64_t m = 0; m < batch; ++m, sums += kWidth)
                    accumulate(weights, factors[m], (tile >> strip.shift) - first, sums);
            }
        }
    }

private:
    static constexpr int kVectors = kWidth / kLanes, kPairs = 4, kGroups = kRows / 2 / kPairs;
    using Weights = __m256i[kGroups * kPairs][kVectors];

    // x times the scales, for one group of rows. Each lane is for another block.
    struct Factors {
        Int pairs[kPairs];
        Float largest;
    };

    static void prepare(const Strip& strip, int64_t first, int64_t end, const float* x,
                        int64_t batch, Factors (*factors)[kGroups]) {
        const Int least = Int(broadcast(0x1p-126f));  // so that the reciprocal is finite
        const __m256i is_inside = __m256i(lane_numbers() < int32_t(end - first));
        for (int group = 0; group < kGroups; ++group, x += 2 * kPairs * batch) {
            Float scales[2 * kPairs];
            for (int r = 0; r < 2 * kPairs; ++r)
                scales[r] =
                    _mm256_maskload_ps(strip.scales[2 * kPairs * group + r] + first, is_inside);
            for (int64_t m = 0; m < batch; ++m) {
                Float values[2 * kPairs];
                Int largest = least;
                for (int r = 0; r < 2 * kPairs; ++r) {
                    values[r] = scales[r] * x[r * batch + m];
                    largest = max(largest, magnitude_bits(values[r]));
                }
                const Float inverse = 1 / Float(largest);
                const auto fixed = [&](int r) {
                    return Unsigned(_mm256_cvtps_epi32(values[r] * inverse *
                                                       float(NibbleDot::kActivationUnit)));
                };
                Factors& out = factors[m][group];
                for (int pair = 0; pair < kPairs; ++pair)
                    out.pairs[pair] = Int((fixed(2 * pair) & 0xffff) | fixed(2 * pair + 1) << 16);
                out.largest = Float(largest);
            }
        }
    }

    static NYBBLE_INLINE void decode(const NibbleDot dot, const Strip& strip, int64_t tile,
                                     Weights& weights) {
        for (int pair = 0; pair < kRows / 2; ++pair) {
            const auto first = load_as<__m256i>(strip.codes_at(2 * pair, tile * kWidth / 2));
            const auto second = load_as<__m256i>(strip.codes_at(2 * pair + 1, tile * kWidth / 2));
            dot.look_up(_mm256_unpacklo_epi8(first, second), weights[pair]);
            dot.look_up(_mm256_unpackhi_epi8(first, second), weights[pair] + kVectors / 2);
        }
    }

    static NYBBLE_INLINE void accumulate(const Weights& weights, const Factors* factors,
                                         int64_t block, float* sums) {
        __m256i x[kGroups][kPairs];
        Float largest[kGroups];
        for (int group = 0; group < kGroups; ++group) {
            largest[group] = broadcast(factors[group].largest[block]);
            for (int pair = 0; pair < kPairs; ++pair)
                x[group][pair] = _mm256_set1_epi32(factors[group].pairs[pair][block]);
        }
#pragma GCC unroll 1
        for (int v = 0; v < kVectors; ++v) {
            Float sum = load(sums + v * kLanes);
            for (int group = 0; group < kGroups; ++group) {
                Unsigned products = {};
                for (int pair = 0; pair < kPairs; ++pair)
                    products += Unsigned(
                        _mm256_madd_epi16(weights[group * kPairs + pair][v], x[group][pair]));
                sum = fma(_mm256_cvtepi32_ps(__m256i(products)), largest[group], sum);
            }
            store(sums + v * kLanes, sum);
        }
    }

    NibbleDot dot_;
};

}  // namespace nybble::rows
