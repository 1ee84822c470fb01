// The product of trellis codes and a few rows of x, which is rotated instead of the weights.
//
// Each lane takes a word of every plane, so a step covers 32 * kLanes columns. Transposing the
// words' bits gives the ranks. A level is an integer of 16 bits, so x is in fixed point too, as two
// parts of 12 bits. Together they are as precise as the float32 sums of the rotation, and a lane's
// 32 products with each of them fit 32 bits.
#include <array>

#include "cpu/blocks.h"
#include "cpu/shorts.h"
#include "cpu/trellis.h"

namespace nybble::trellis {
namespace {

constexpr int kStep = 32 * kLanes, kRows = GroupProduct::kRows;
constexpr float kHighUnit = 2048, kLowUnit = 4096;

#ifdef NYBBLE_ISA_AVX512
constexpr int kMostBitsInTable = 5;
#else
constexpr int kMostBitsInTable = 0;
#endif

// One step of a row. Field n of word j belongs to each lane's column kField * n + j. It holds the
// rank if there is a table of levels, and else `odd`, shifted to the top of a byte.
template <int kBits> class Step {
    static constexpr bool kHasTable = kBits <= kMostBitsInTable;
    static constexpr int kLowest = kHasTable ? 0 : 7 - kBits;  // the place of a rank's lowest bit

public:
    static constexpr int kField = kHasTable && kBits <= 3 ? 4 : 8;
    static constexpr float kUnit = kHasTable ? 1 : 1.0f / (1 << 2 * (6 - kBits));  // of a level

    Step() = default;

    NYBBLE_INLINE Step(const uint8_t* codes, int64_t plane_bytes) {
        using Paths = uint64_t __attribute__((vector_size(sizeof(Unsigned))));
        const Paths path = load_as<Paths>(codes);
        words_[kLowest] = Unsigned(path << 1), words_[kLowest + 1] = Unsigned(path ^ path << 2);
#pragma GCC unroll 8
        for (int plane = 1; plane < kBits; ++plane)
            words_[kLowest + 1 + plane] = load_as<Unsigned>(codes + plane * plane_bytes);
        if constexpr (!kHasTable) words_[kLowest - 1] = ~Unsigned{}, words_[7] = ~words_[7];
#pragma GCC unroll 4
        for (int gap = 1; gap < kField; gap *= 2) {
            const uint32_t mask = ~0u / ((1 << gap) + 1);
#pragma GCC unroll 8
            for (int at = 0; at < kField; ++at) {
                if (at & gap) continue;
                const Unsigned low = words_[at], high = words_[at + gap];
                // A table ignores the bits above a rank, so they need not be cleared.
                if (kHasTable && at / gap * gap + gap > kBits) {
                    words_[at + gap] = low >> gap;
                    continue;
                }
                words_[at] = ((low ^ high << gap) & mask) ^ high << gap;
                words_[at + gap] = ((low >> gap ^ high) & mask) ^ high;
            }
        }
    }

    // Returns the levels of each lane's columns `column` and `column` + 16.
    NYBBLE_INLINE Int levels(int column) const {
        const Unsigned word = words_[column % kField];
        const int shift = column / kField * kField;
#if defined(NYBBLE_ISA_AVX512)
        if constexpr (kHasTable) {
            const __m512i ranks = __m512i(word >> shift), low = load_as<__m512i>(kTable.data());
            if constexpr (kBits <= 4) return Int(_mm512_permutexvar_epi16(ranks, low));
            return Int(_mm512_permutex2var_epi16(low, ranks, load_as<__m512i>(&kTable[32])));
        }
        const __m512i sizes =
            _mm512_maskz_add_epi8(0x5555555555555555ull << shift / 8,
                                  _mm512_abs_epi8(__m512i(word)), _mm512_set1_epi8(-128));
        return Int(_mm512_maddubs_epi16(sizes, __m512i(word)));
#elif defined(NYBBLE_ISA_AVX2)
        const Unsigned sizes = Unsigned(_mm256_abs_epi8(__m256i(word))) | 0x80808080;
        return Int(_mm256_maddubs_epi16(__m256i(sizes & 0x00ff00ffu << shift), __m256i(word)));
#else
        const Shorts odd = Shorts(word << (8 - shift)) >> 8;
        return Int(odd * ((odd < 0 ? -odd : odd) + 128));
#endif
    }

private:
    static constexpr std::array<int16_t, 64> kTable = [] {
        std::array<int16_t, 64> table = {};
        for (int at = 0; at < 64; ++at) {
            const int odd = at % (2 << kBits) * 2 + 1 - (2 << kBits);
            table[at] = odd * (std::max(odd, -odd) + (2 << kBits));
        }
        return table;
    }();

    Unsigned words_[kField] = {};
};

// A short step reads into the next plane, and the last plane of the weight has none.
template <int kBits>
NYBBLE_INLINE Step<kBits> step_at(const GroupedWeight& w, int64_t row, int64_t start) {
    int64_t plane_bytes = w.columns / 8;
    const uint8_t* from = w.codes + row * kBits * plane_bytes + start / 8;
    uint8_t padded[kBits * kStep / 8];
    if (__builtin_expect(row >= w.rows - kStep / kBlock && start + kStep > w.columns, false)) {
        std::memset(padded, 0, sizeof padded);
        for (int plane = 0; plane < kBits; ++plane)
            std::memcpy(padded + plane * kStep / 8, from + plane * plane_bytes,
                        plane_bytes - start / 8);
        from = padded, plane_bytes = kStep / 8;
    }
    return {from, plane_bytes};
}

// sums[b][r] = x[b] * W[row + r]. A short tile repeats its last row.
template <int kBits, int kBatch>
void multiply_tile(const GroupedWeight& w, const Factors& factors, int64_t row, int64_t rows,
                   const float* x, float (*sums)[kRows]) {
    constexpr int kTogether = kLanes == 16 ? 2 : 1;  // rows that share each load of x
    constexpr float kUnit = Step<kBits>::kUnit / kHighUnit;
    const int64_t columns = w.columns, stride = GroupProduct::arranged_size(columns);
    const uint8_t* ahead = w.codes + (row + kRows) * w.row_bytes();
    const float* const x_scales = x + ceil_div(columns, kStep) * kStep;
    Float totals[kRows][kBatch] = {};
    for (int64_t start = 0; start < columns; start += kStep) {
        const int words = std::min<int64_t>(kStep, columns - start) / 32;
#pragma GCC unroll 1
        for (int64_t first = 0; first < rows; first += kTogether) {
            for (int byte = 0; byte < kTogether * kBits * kStep / 8; byte += 64)
                prefetch(ahead, byte);
            ahead += kTogether * kBits * 4 * words;
            const auto own = [=](int r) { return std::min(first + r, rows - 1); };
            Step<kBits> steps[kTogether];
#pragma GCC unroll 4
            for (int r = 0; r < kTogether; ++r) steps[r] = step_at<kBits>(w, row + own(r), start);
            Int parts[kTogether][2 * kBatch] = {};
#pragma GCC unroll 16
            for (int column = 0; column < 16; ++column) {
                Int levels[kTogether];
#pragma GCC unroll 4
                for (int r = 0; r < kTogether; ++r) levels[r] = steps[r].levels(column);
#pragma GCC unroll 8
                for (int at = 0; at < 2 * kBatch; ++at) {
                    const Int inputs =
                        load_as<Int>(x + at / 2 * stride + start + (2 * column + at % 2) * kLanes);
#pragma GCC unroll 4
                    for (int r = 0; r < kTogether; ++r)
                        add_short_products(parts[r][at], levels[r], inputs);
                }
            }
#pragma GCC unroll 4
            for (int r = 0; r < kTogether; ++r) {
                const Float scales =
                    picked(load(factors.scales + (own(r) * columns + start) / kBlock),
                           Unsigned(lane_numbers()) >> 1);
#pragma GCC unroll 4
                for (int b = 0; b < kBatch; ++b) {
                    const Float sum =
                        fma(as_floats(parts[r][2 * b + 1]), broadcast(kUnit / kLowUnit),
                            as_floats(parts[r][2 * b]) * kUnit);
                    const Float scale = scales * load(x_scales + b * stride + start / 32);
                    Float& total = totals[first + r][b];
                    total = lane_numbers() < words ? fma(sum, scale, total) : total;
                }
            }
        }
    }
    for (int at = 0; at < kBatch * kRows; ++at)
        sums[at / kRows][at % kRows] = reduce_add(totals[at % kRows][at / kRows]);
}

}  // namespace

// A step has a vector for each part of each pair of columns. The lanes' scales follow the row.
void arrange(const float* x, int64_t columns, float* out) {
    float* const scales = out + ceil_div(columns, kStep) * kStep;
    for (int64_t start = 0; start < columns; start += kStep) {
        const int words = std::min<int64_t>(kStep, columns - start) / 32;
        float rotated[kStep];
        for (int first = 0; first < 32 * words; first += kBlock) {
            Float block[kVectors];
            for (int at = 0; at < kVectors; ++at)
                block[at] = with_signs(load(x + start + first + at * kLanes), at);
            hadamard(block);
            std::memcpy(rotated + first, block, sizeof block);
        }
        store(scales + start / 32, Float{});  // what an unused lane held might be slow to multiply
        for (int word = 0; word < words; ++word) {
            const float* own = rotated + 32 * word;
            const float absmax = scales[start / 32 + word] = absmax_of(own, 32);
            const Normalizer normalize(absmax, kHighUnit);
            uint32_t pairs[2][16];  // the high and the low parts of columns c and c + 16
            for (int c = 0; c < 16; c += kLanes) {
                Unsigned both[2] = {};
                for (int half = 0; half < 2; ++half) {
                    const Float value = normalize(load(own + 16 * half + c));
                    const Float high = value + kRounder;
                    const Float low = (value - (high - kRounder)) * kLowUnit + kRounder;
                    both[0] |= (Unsigned(high) & 0xffff) << 16 * half;
                    both[1] |= (Unsigned(low) & 0xffff) << 16 * half;
                }
                store_as(pairs[0] + c, both[0]), store_as(pairs[1] + c, both[1]);
            }
#pragma GCC unroll 32
            for (int at = 0; at < 32; ++at)
                store_as(out + start + at * kLanes + word, pairs[at % 2][at / 2]);
        }
    }
}

GroupProduct::Tile tile_for(int bits, int batch) {
    GroupProduct::Tile tile = nullptr;
    with_constant<5>(bits - 1, [&](auto fewer) {
        constexpr int kBits = decltype(fewer)::value + 1;
        tile = batch == 1   ? multiply_tile<kBits, 1>
               : batch == 2 ? multiply_tile<kBits, 2>
                            : multiply_tile<kBits, GroupProduct::kBatch>;
    });
    return tile;
}

}  // namespace nybble::trellis
