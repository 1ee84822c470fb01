// The product of weights in groups on x86, where each lane takes eight columns in a row.
//
// Those are of one group, so a lane sums their products with the bare codes, and then applies the
// scale and the offset once. That suits small groups, and AVX2, which multiplies 16-bit integers
// faster than it can make floats of the codes.
#pragma once

#include "cpu/groups.h"
#include "cpu/shorts.h"

namespace nybble::lanes {

constexpr int kStep = 8 * kLanes, kRows = GroupProduct::kRows;

// GCC would repeat a plain load for each use.
NYBBLE_INLINE Unsigned load_once(const uint8_t* from) {
    Unsigned words = load_as<Unsigned>(from);
    asm("" : "+v"(words));
    return words;
}

// out[s] has the codes of each lane's columns s and s + 4.
template <int kBits>
NYBBLE_INLINE void read_pairs(const uint8_t* codes, const uint8_t* high, Unsigned (&out)[4]) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Unsigned))));
    const Halves nibbles = Halves(load_once(codes));
    Halves more = {};  // the high bits of each half's four codes
    if constexpr (kBits == 5) more = Halves(load_bytes(high) | load_bytes(high) << 12);
    if constexpr (kBits == 6) {
        const Unsigned both = load_words(high);
        more = Halves((both | both << 8) & 0x00ff00ff);
    }
#pragma GCC unroll 4
    for (int s = 0; s < 4; ++s) {
        const int right = s * (kBits - 4) - 4;
        const Halves rest = right < 0 ? more << -right : more >> right;
        out[s] = Unsigned((nibbles >> 4 * s & 15) | (rest & uint16_t((1 << kBits) - 16)));
    }
}

#ifdef NYBBLE_ISA_AVX2

constexpr bool suits(int bits, bool is_float, bool) { return !is_float || bits == 4; }

// As in NibbleDot, x is in fixed point, and the eight inputs of a lane share a scale.
constexpr float kUnit = 1.0f / INT16_MAX;

// Writes four vectors of pairs and one of scales, and returns the sums.
inline Float write_step(const Float (&x)[8], float* out) {
    Int largest = {}, sums = {};
    for (const Float& values : x) largest = max(largest, magnitude_bits(values));
    const Float divisor = largest == 0 ? broadcast(1) : Float(largest);
    const auto fixed = [&](Float values) { return Int(values / divisor * INT16_MAX + kRounder); };
    for (int s = 0; s < 4; ++s) {
        const Int pairs = Int((Unsigned(fixed(x[s])) & 0xffff) | Unsigned(fixed(x[s + 4])) << 16);
        store_as(out + s * kLanes, pairs);
        sums += Int(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
    }
    store_as(out + 4 * kLanes, largest);
    return as_floats(sums) * Float(largest);
}

template <int kBits, bool kIsFloat> class Levels {
public:
    static constexpr float kLevelUnit = kIsFloat ? 1.0f / 512 : 1;

    NYBBLE_INLINE Levels(const uint8_t* codes, const uint8_t* high) {
        if constexpr (kIsFloat) {
            const __m256i doubled = _mm256_broadcastsi128_si256(
                _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
            for (int s = 0; s < 2; ++s) {
                const Unsigned nibbles = load_once(codes) >> 4 * s & 0x0f0f0f0f;
                const __m256i levels = _mm256_shuffle_epi8(doubled, __m256i(nibbles));
                pairs_[s] = Unsigned(_mm256_slli_epi16(levels, 8));
                pairs_[s + 2] = Unsigned(levels) & 0xff00ff00;
            }
        } else if constexpr (kBits == 8) {
            // Each eight bytes become the words of columns 0, 1, 4, 5 and of 2, 3, 6, 7.
            const __m256i order = _mm256_broadcastsi128_si256(
                _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
            const auto fourths = [&](int first) {
                const __m256i bytes = _mm256_set_m128i(load_as<__m128i>(codes + first + 32),
                                                       load_as<__m128i>(codes + first));
                return _mm256_shuffle_epi8(bytes, order);
            };
            const __m256i words[2] = {_mm256_unpacklo_epi64(fourths(0), fourths(16)),
                                      _mm256_unpackhi_epi64(fourths(0), fourths(16))};
            for (int s = 0; s < 2; ++s) {
                pairs_[2 * s] = Unsigned(words[s]) & 0x00ff00ff;
                pairs_[2 * s + 1] = Unsigned(_mm256_srli_epi16(words[s], 8));
            }
        } else {
            read_pairs<kBits>(codes, high, pairs_);
        }
    }

    NYBBLE_INLINE Float times(const float* x) const {
        Int sum = Int(_mm256_madd_epi16(__m256i(pairs_[0]), load_as<__m256i>(x)));
#pragma GCC unroll 4
        for (int s = 1; s < 4; ++s)
            add_short_products(sum, Int(pairs_[s]), load_as<Int>(x + s * kLanes));
        return as_floats(sum) * load(x + 4 * kLanes);
    }

private:
    Unsigned pairs_[4];
};

// Adds a step of each row. `read(r)` gives its levels.
template <int kBatch, class Read>
NYBBLE_INLINE void add_step(const Read& read, const Float (&scales)[kRows], const float* x,
                            int64_t stride, Float (&sums)[kBatch][kRows]) {
    unrolled<kRows, 1>([&](int r, int) {
        const auto levels = read(r);
        unrolled<1, kBatch>([&](int, int b) {
            sums[b][r] = fma(scales[r], levels.times(x + b * stride), sums[b][r]);
        });
    });
}

#else

// Larger groups of four bits are quicker through a table of their sixteen values.
constexpr bool suits(int bits, bool, bool has_small_groups) { return has_small_groups || bits % 4; }

constexpr float kUnit = 1;

inline Float write_step(const Float (&x)[8], float* out) {
    std::memcpy(out, x, sizeof x);
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

template <int kBits, bool kIsFloat> class Levels {
public:
    static constexpr float kLevelUnit = 1;

    Levels() = default;

    NYBBLE_INLINE Levels(const uint8_t* codes, const uint8_t* high) {
        if constexpr (kIsFloat)
            words_[0] = load_once(codes);
        else
            read_pairs<kBits>(codes, high, words_);
    }

    NYBBLE_INLINE Float at(int column) const {
        if constexpr (kIsFloat) return lookup(kE2M1, words_[0] >> 4 * column);
        return as_floats(Int(column < 4 ? words_[column] & 0xffff : words_[column - 4] >> 16));
    }

private:
    Unsigned words_[4];
};

// Adds a step of each row. `read(r)` gives its levels. A whole batch leaves no registers for the
// step's own sums, so it scales the levels instead.
template <int kBatch, class Read>
NYBBLE_INLINE void add_step(const Read& read, const Float (&scales)[kRows], const float* x,
                            int64_t stride, Float (&sums)[kBatch][kRows]) {
    constexpr bool kScalesLevels = kBatch > 2;
    decltype(read(0)) levels[kRows];
    unrolled<kRows, 1>([&](int r, int) { levels[r] = read(r); });
    Float own[kBatch][kRows] = {};
    unrolled<8, kRows>([&](int column, int r) {
        const Float level = kScalesLevels ? levels[r].at(column) * scales[r] : levels[r].at(column);
        unrolled<1, kBatch>([&](int, int b) {
            Float& sum = kScalesLevels ? sums[b][r] : own[b][r];
            sum = fma(level, load(x + b * stride + column * kLanes), sum);
        });
    });
    if constexpr (!kScalesLevels)
        unrolled<kBatch, kRows>(
            [&](int b, int r) { sums[b][r] = fma(scales[r], own[b][r], sums[b][r]); });
}

#endif

// Zeros fill up the last step. The sums of each lane's inputs come after it.
inline void arrange(const float* x, int64_t columns, float* out) {
    float* const sums = out + ceil_div(columns, kStep) * kStep;
    for (int64_t start = 0; start < columns; start += kStep) {
        float padded[kStep] = {};
        std::copy_n(x + start, std::min<int64_t>(kStep, columns - start), padded);
        Float step[8];
        for (int at = 0; at < kStep; ++at) step[at % 8][at / 8] = padded[at];
        store(sums + start / 8, write_step(step, out + start));
    }
}

// Follows which group each lane is in, from step to step.
class Places {
public:
    int64_t first = 0;  // the group of the first lane
    Unsigned later;     // how many groups further on each lane is

    explicit Places(const GroupedWeight& w)
        : size_(w.group_size), whole_(kStep / size_), rest_(kStep % size_),
          is_regular_(rest_ == 0 || size_ % kStep == 0) {
        locate();
    }

    NYBBLE_INLINE void advance() {
        first += whole_, within_ += rest_;
        if (within_ >= size_) within_ -= size_, ++first;
        if (__builtin_expect(!is_regular_, false)) locate();
    }

    // The next row's scale might be NaN, which even the zeros after x would keep.
    NYBBLE_INLINE void stay_below(int64_t groups) {
        later = Unsigned(min(Int(later), Int{} + int32_t(groups - 1 - first)));
    }

private:
    NYBBLE_INLINE void locate() {
        const Float middles = as_floats(8 * lane_numbers() + int32_t(within_ + 4));
        later = Unsigned(Lanes<Float>::truncate(middles / float(size_)));
    }

    const int64_t size_, whole_, rest_;
    const bool is_regular_;
    int64_t within_ = 0;  // columns of the first group that lie before the step
};

// sums[b][r] = x[b] * W[row + r], from folded factors. A short tile repeats its last row.
template <int kBits, bool kIsFloat, int kBatch>
__attribute__((flatten)) void multiply_tile(const GroupedWeight& w, const Factors& factors,
                                            int64_t row, int64_t rows, const float* x,
                                            float (*sums)[kRows]) {
    using Own = Levels<kBits, kIsFloat>;
    constexpr int kBytes = kBits == 8 ? kStep : kStep / 2, kHighBytes = kStep * (kBits % 4) / 8;
    const int64_t columns = w.columns, groups = w.per_row(), steps = ceil_div(columns, kStep);
    const int64_t stride = GroupProduct::arranged_size(columns), left = columns % kStep;
    const uint8_t *codes[kRows], *high[kRows];
    const float *scales[kRows], *zeros[kRows], *const x_sums = x + steps * kStep;
    for (int r = 0; r < kRows; ++r) {
        const int64_t own = std::min<int64_t>(r, rows - 1);
        codes[r] = w.codes + (row + own) * w.row_bytes();
        high[r] = w.high_bits + (row + own) * w.high_bytes();
        scales[r] = factors.scales + own * groups, zeros[r] = factors.zeros + own * groups;
    }
    const int64_t ahead = std::max<int64_t>(kRows * columns / kStep, 4096 / kBytes);  // in steps
    Places places(w);
    Float acc[kBatch][kRows] = {};
    const auto add = [&](int64_t step, const auto& read) {
        const auto of_lanes = [&](const float* all) {
            return lookup(all + places.first, places.later);
        };
        Float own[kRows];
        unrolled<kRows, 1>([&](int r, int) { own[r] = of_lanes(scales[r]); });
        unrolled<kRows, kIsFloat ? 0 : kBatch>([&](int r, int b) {
            acc[b][r] =
                fma(of_lanes(zeros[r]), load(x_sums + b * stride + step * kLanes), acc[b][r]);
        });
        add_step(read, own, x + step * kStep, stride, acc);
    };
    const int64_t whole = columns / kStep;
    for (int64_t step = 0; step < whole; ++step, places.advance()) {
        for (int byte = 0; byte < kRows * kBytes; byte += 64)
            prefetch(codes[0], (ahead + kRows * step) * kBytes + byte);
        for (int byte = 0; byte < kRows * kHighBytes; byte += 64)
            prefetch(high[0], (ahead + kRows * step) * kHighBytes + byte);
        add(step,
            [&](int r) { return Own(codes[r] + step * kBytes, high[r] + step * kHighBytes); });
    }
    if (left) {
        uint8_t padded[kRows][kBytes + kHighBytes];
        unrolled<kRows, 1>([&](int r, int) {
            codes[r] += whole * kBytes, high[r] += whole * kHighBytes;
            // A short step reads into the next rows, and the last rows have none.
            if (row + kRows + kStep / 32 <= w.rows) return;
            std::memset(padded[r], 0, sizeof padded[r]);
            std::copy_n(codes[r], left * kBytes / kStep, padded[r]);
            std::copy_n(high[r], left * kHighBytes / kStep, padded[r] + kBytes);
            codes[r] = padded[r], high[r] = padded[r] + kBytes;
        });
        places.stay_below(groups);
        add(whole, [&](int r) { return Own(codes[r], high[r]); });
    }
    constexpr float kBothUnits = kUnit * Own::kLevelUnit;
#pragma GCC unroll 16
    for (int i = 0; i < kBatch * kRows; ++i)
        sums[i / kRows][i % kRows] = reduce_add(acc[i / kRows][i % kRows]) * kBothUnits;
}

}  // namespace nybble::lanes
