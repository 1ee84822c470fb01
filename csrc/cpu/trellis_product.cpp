// The product of trellis codes and a few rows of x, which is rotated instead of the weights.
//
// Each lane takes a word of every plane, so a step covers 32 * kLanes columns. Transposing the
// words' bits gives the ranks. A level is an integer of 16 bits, so x is in fixed point too, as two
// parts of 12 bits. Together they are as precise as the float32 sums of the rotation, and a lane's
// 32 products with each of them fit 32 bits. AVX2 has one part of 16 bits, as it has for NF4.
#include <array>

#include "cpu/blocks.h"
#include "cpu/shorts.h"
#include "cpu/trellis.h"

namespace nybble::trellis {
namespace {

constexpr int kStep = 32 * kLanes, kRows = GroupProduct::kRows;

#ifdef NYBBLE_ISA_AVX2
constexpr int kParts = 1, kMostBitsInTable = 3;
#elif defined(NYBBLE_ISA_AVX512)
constexpr int kParts = 2, kMostBitsInTable = 5;
#else
constexpr int kParts = 2, kMostBitsInTable = 0;
#endif
constexpr float kHighUnit = kParts == 1 ? INT16_MAX : 2048, kLowUnit = 4096;

// One step of a row. Field n of word j belongs to each lane's column kField * n + j. It holds the
// rank if there is a table of levels, and else `odd`, shifted to the top of a byte.
template <int kBits> class Step {
public:
    static constexpr bool kHasTable = kBits <= kMostBitsInTable;
    static constexpr int kLowest = kHasTable ? 0 : 7 - kBits;  // the place of a rank's lowest bit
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

    // In this order, the columns of one word follow each other.
    static constexpr int column_at(int turn) {
        if (kField == 8) return turn / 2 + turn % 2 * 8;
        return turn / 4 + turn / 2 % 2 * 4 + turn % 2 * 8;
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
        if constexpr (kHasTable) {
            // The levels of 2 bits fit a byte. The others are products of two.
            const auto look_up = [&](const auto& table) {
                const __m256i ranks = __m256i(word >> shift % 8 & 0x0f0f0f0f);
                return _mm256_shuffle_epi8(load_as<__m256i>(table.data()), ranks);
            };
            const Unsigned sizes = kBits == 2 ? Unsigned{} + 0x01010101 : Unsigned(look_up(kSizes));
            const __m256i own = __m256i(sizes & 0x00ff00ffu << shift / 8 * 8);
            return Int(_mm256_maddubs_epi16(own, look_up(kSigned)));
        }
        const Unsigned sizes = Unsigned(_mm256_abs_epi8(__m256i(word))) | 0x80808080;
        return Int(_mm256_maddubs_epi16(__m256i(sizes & 0x00ff00ffu << shift), __m256i(word)));
#else
        const Shorts odd = Shorts(word << (8 - shift)) >> 8;
        return Int(odd * ((odd < 0 ? -odd : odd) + 128));
#endif
    }

private:
    // A level is `odd` times `size`. A table repeats, for any bits above a rank.
    template <class T, class Entry> static constexpr std::array<T, 64> table_of(Entry entry) {
        std::array<T, 64> table = {};
        for (int at = 0; at < 64; ++at) {
            const int odd = at % (2 << kBits) * 2 + 1 - (2 << kBits);
            table[at] = T(entry(odd, std::max(odd, -odd) + (2 << kBits)));
        }
        return table;
    }

    static constexpr auto kTable = table_of<int16_t>([](int odd, int size) { return odd * size; });
    static constexpr auto kSizes = table_of<uint8_t>([](int, int size) { return size; });
    static constexpr auto kSigned =
        table_of<int8_t>([](int odd, int size) { return kBits == 2 ? odd * size : odd; });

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
    // Levels that fill 16 bits, times inputs that do, leave no room for an integer sum.
    constexpr bool kAddsFloats = kParts == 1 && !Step<kBits>::kHasTable;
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
            Int parts[kTogether][kParts * kBatch] = {};
            Float floats[kTogether][kBatch] = {};
#pragma GCC unroll 16
            for (int turn = 0; turn < 16; ++turn) {
                const int column = kParts == 1 ? Step<kBits>::column_at(turn) : turn;
                Int levels[kTogether];
#pragma GCC unroll 4
                for (int r = 0; r < kTogether; ++r) levels[r] = steps[r].levels(column);
#pragma GCC unroll 8
                for (int at = 0; at < kParts * kBatch; ++at) {
                    const Int inputs = load_as<Int>(x + at / kParts * stride + start +
                                                    (kParts * column + at % kParts) * kLanes);
#pragma GCC unroll 4
                    for (int r = 0; r < kTogether; ++r) {
#ifdef NYBBLE_ISA_AVX2
                        if (kAddsFloats) {
                            floats[r][at] += as_floats(
                                Int(_mm256_madd_epi16(__m256i(levels[r]), __m256i(inputs))));
                            continue;
                        }
#endif
                        add_short_products(parts[r][at], levels[r], inputs);
                    }
                }
            }
#pragma GCC unroll 4
            for (int r = 0; r < kTogether; ++r) {
                const Float scales =
                    picked(load(factors.scales + (own(r) * columns + start) / kBlock),
                           Unsigned(lane_numbers()) >> 1);
#pragma GCC unroll 4
                for (int b = 0; b < kBatch; ++b) {
                    Float sum =
                        (kAddsFloats ? floats[r][b] : as_floats(parts[r][kParts * b])) * kUnit;
                    if constexpr (kParts == 2)
                        sum = fma(as_floats(parts[r][2 * b + 1]), broadcast(kUnit / kLowUnit), sum);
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
            for (int at = 0; at < 16 * kParts; ++at)
                store_as(out + start + at * kLanes + word, pairs[at % kParts][at / kParts]);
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
