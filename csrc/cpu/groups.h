// Decoding weights that have a scale for each group along a row; formats/groups.py describes them.
//
// A step decodes 2 * kLanes columns into two vectors: the even columns, and the odd ones.
#pragma once

#include "cpu/products.h"

namespace nybble {

constexpr int kStepColumns = 2 * kLanes;
constexpr int kOuterSize = 256;
alignas(64) constexpr float kE2M1[] = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                       -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6};

struct GroupedWeight : NybbleGroups, NybbleGroupTensors {
    int64_t per_row() const { return ceil_div(columns, group_size); }
    int64_t row_bytes() const { return is_trellis || bits == 8 ? columns / 8 * bits : columns / 2; }
    int64_t high_bytes() const { return is_trellis ? 0 : columns * (bits % 4) / 8; }
};

using Words = uint16_t __attribute__((vector_size(2 * kLanes)));

inline Words widened(const uint8_t* bytes) {
#if defined(NYBBLE_ISA_AVX512)
    return Words(_mm256_cvtepu8_epi16(load_as<__m128i>(bytes)));
#else
    Words words;
    store_words(&words, Unsigned(load_bytes(bytes)));
    return words;
#endif
}

inline Float from_halves(Words bits) {
    Half halves[kLanes];
    store_as(halves, bits);
    return load(halves);
}

// The E4M3 floats in the high byte of each word, over 256, as float16. A NaN is not kept.
inline Words e4m3_bits(Words words) {
    using Signed = int16_t __attribute__((vector_size(2 * kLanes)));
    return Words(Signed(words) >> 1) & 0xbf80;
}

inline Float as_floats(Int values) { return __builtin_convertvector(values, Float); }

NYBBLE_INLINE Float picked(Float values, Unsigned lanes) {
    const Float table[] = {values, values};  // a table may be longer than a vector
    return lookup(table, lanes);
}

// Converts bytes a vector at a time, without reading past the last. `then` takes the floats and
// their place, and saves a second pass.
template <class Convert, class Then>
NYBBLE_INLINE void bytes_to_floats(const uint8_t* from, int64_t count, float* to,
                                   const Convert& convert, const Then& then) {
    const int64_t whole = count - count % kLanes;
#pragma GCC unroll 4
    for (int64_t i = 0; i < whole; i += kLanes) store(to + i, then(convert(from + i), i));
    if (whole == count) return;
    uint8_t rest[kLanes] = {};
    std::copy(from + whole, from + count, rest);
    store(to + whole, then(convert(rest), whole));
}

constexpr auto kAsTheyAre = [](Float values, int64_t) { return values; };

template <class Then>
void read_factors(const void* stored, int type, int64_t first, int64_t count, float* to,
                  Then then) {
    const int size = type == NYBBLE_SCALE_FLOAT32 ? 4 : type <= NYBBLE_SCALE_BFLOAT16 ? 2 : 1;
    for (int64_t byte = 0; byte < count * size; byte += 64)  // those of the next call
        prefetch(stored, (first + count) * size + byte);
    if (type <= NYBBLE_SCALE_BFLOAT16) {
        with_dtype(NybbleDtype(type), [&](auto kind) {
            to_floats(static_cast<const decltype(kind)*>(stored) + first, count, to);
        });
        if constexpr (!std::is_same_v<const Then, decltype(kAsTheyAre)>)
            for (int64_t i = 0; i < count; i += kLanes) store(to + i, then(load(to + i), i));
        return;
    }
    const auto from_bytes = [&](const auto& convert) {
        bytes_to_floats(static_cast<const uint8_t*>(stored) + first, count, to, convert, then);
    };
    if (type == NYBBLE_SCALE_INT8)
        return from_bytes([](const uint8_t* at) {
            return as_floats(load_int8(reinterpret_cast<const int8_t*>(at)));
        });
    if (type == NYBBLE_SCALE_UINT8)  // a power of two; the ends are 2^-127 and NaN
        return from_bytes([](const uint8_t* at) {
            const Int powers = load_bytes(at);
            return Float(powers << 23 | (((powers == 0) | (powers == 255)) & 1 << 22));
        });
    from_bytes([](const uint8_t* at) {
        const Words bits = e4m3_bits(widened(at) << 8);
        return from_halves(bits | ((bits + 0x80) & 0x4000)) * 256;  // only a NaN carries
    });
}

// The float32 scale, zero point and offset of each of some groups.
class Factors {
public:
    float *scales, *zeros, *offsets;

    // Loads and stores may run two vectors past the last group.
    static constexpr int64_t floats_for(int64_t groups) {
        return kBuffers * (groups / kLanes + 3) * kLanes;
    }

    Factors(const GroupedWeight& w, int64_t groups, float* memory) : w_(w) {
        const int64_t size = floats_for(groups) / kBuffers;
        scales = memory, zeros = scales + size, offsets = zeros + size, outer_ = offsets + size;
        std::fill_n(memory, kBuffers * size, -0.0f);  // an offset that changes no sum, not even -0
        std::fill_n(zeros, size, float(w.zero_point));
    }

    // Reads whole rows, or a part of one that begins and ends with its outer scales. Products can
    // afford another rounding, and save the divisions.
    void read(int64_t first, int64_t count, bool is_exact) {
        if (is_exact || !w_.divisors || w_.outer_scales || !read_over_divisors(first, count)) {
            read_nested(w_.scales, w_.scale_type, w_.outer_scales, first, count, scales);
            divide(first, count);
        }
        if (w_.offsets)
            read_nested(w_.offsets, w_.offset_type, w_.outer_offsets, first, count, offsets);
        for (int64_t byte = 0; w_.zero_points && byte < count; byte += 64)
            prefetch(w_.zero_points, first + count + byte);
        if (w_.zero_points)
            bytes_to_floats(
                w_.zero_points + first, count, zeros,
                [](const uint8_t* at) { return as_floats(load_bytes(at)); }, kAsTheyAre);
    }

    // Makes `zeros` the value of the code 0, which costs a rounding and saves a subtraction.
    void fold(int64_t count) {
        if (!w_.zero_points && w_.zero_point == 0) return void(zeros = offsets);
        const float *scales = this->scales, *offsets = this->offsets;  // which no store may change
        float* const zeros = this->zeros;
        const bool has_own = w_.zero_points;
        const Float shared = broadcast(w_.zero_point);
        for (int64_t i = 0; i < count; i += kLanes) {
            const Float zero = has_own ? load(zeros + i) : shared;
            store(zeros + i, fma(-zero, load(scales + i), load(offsets + i)));
        }
    }

private:
    static constexpr int kBuffers = 4;

    void read_nested(const void* stored, int type, const void* outer, int64_t first, int64_t count,
                     float* to) {
        if (!outer) return read_factors(stored, type, first, count, to, kAsTheyAre);
        const int shift = __builtin_ctz(kOuterSize) - __builtin_ctz(w_.group_size);
        to_floats(static_cast<const Half*>(outer) + (first >> shift), count >> shift, outer_);
        prefetch(outer, 2 * ((first + count) >> shift) + 64);
        const Unsigned places = Unsigned(lane_numbers()) >> shift;
        read_factors(stored, type, first, count, to, [=, outers = outer_](Float values, int64_t i) {
            return values * lookup(outers + (i >> shift), places);
        });
    }

    // Of whole rows. Returns false if a divisor has no reciprocal that is as precise.
    bool read_over_divisors(int64_t first, int64_t count) {
        const int64_t groups = w_.per_row();
        for (int64_t start = 0, row = first / groups; start < count; start += groups, ++row) {
            const float reciprocal = 1 / w_.divisors[row];
            if (!std::isnormal(reciprocal)) return false;
            read_factors(w_.scales, w_.scale_type, first + start, groups, scales + start,
                         [=](Float values, int64_t) { return values * reciprocal; });
        }
        return true;
    }

    void divide(int64_t first, int64_t count) {
        const int64_t groups = w_.per_row();
        for (int64_t start = 0; w_.divisors && start < count; start += groups) {
            const float divisor = w_.divisors[(first + start) / groups];
            for (int64_t i = start; i < std::min(start + groups, count); ++i) scales[i] /= divisor;
        }
    }

    const GroupedWeight& w_;
    float* outer_;
};

// With `kSplit`, a step covers two groups. With `kFolded`, it takes factors that were folded.
template <int kBits, bool kIsFloat, bool kSplit = false, bool kFolded = false> struct GroupDecoder {
    using ForProducts = GroupDecoder<kBits, kIsFloat, kSplit, !kIsFloat && kBits != 8>;
    static constexpr int kCodeBits = kBits;
    static constexpr bool kHasFloats = kIsFloat, kIsSplit = kSplit, kIsFolded = kFolded;
    // One register holds the values of all sixteen codes.
    static constexpr bool kHasTable = kBits == 4 && kLanes == 16 && !kSplit;
    static constexpr int kGroupsInRun = kSplit ? 2 : 1, kCodeBytes = kBits == 8 ? 2 : 1;

    struct Group {
        Float scale, zero, offset;  // `scale` is the table, if there is one
    };

    NYBBLE_INLINE static Group group_at(const Factors& factors, int64_t index) {
        const auto spread = [=](const float* values) {
            if constexpr (!kSplit) return broadcast(values[index]);
            return lane_numbers() < kLanes / 2 ? broadcast(values[index])
                                               : broadcast(values[index + 1]);
        };
        Group group = {spread(factors.scales), {}, {}};
        if constexpr (!kIsFloat) group.zero = spread(factors.zeros);
        if constexpr (!kIsFloat && !kFolded) group.offset = spread(factors.offsets);
        if constexpr (kHasTable) group.scale = value_of(lane_numbers(), group);
        if constexpr (kIsFloat && kBits == 8) group.scale *= 256;
        return group;
    }

    // `pair` is half the first column.
    NYBBLE_INLINE static void decode(const Group& group, const uint8_t* codes, const uint8_t* high,
                                     int64_t pair, Float (&out)[2]) {
        codes += pair * kCodeBytes;
        if constexpr (kBits == 8 && kIsFloat) {
            const auto words = load_as<Words>(codes);
            out[0] = from_halves(e4m3_bits(words << 8)) * group.scale;
            out[1] = from_halves(e4m3_bits(words)) * group.scale;
        } else if constexpr (kBits == 8) {
            const Int words = Int(load_words(codes));
            out[0] = value_of(words & 255, group), out[1] = value_of(words >> 8, group);
        } else {
            const Int bytes = load_bytes(codes);
            Int both[2] = {kHasTable || kIsFloat ? bytes : bytes & 15, bytes >> 4};
            if constexpr (kBits > 4) {
                constexpr int kMask = (1 << kBits) - 16;
                const Unsigned words = high_words(high + pair * (kBits - 4) / 4);
                for (int i = 0; i < 2; ++i) {
                    const Unsigned right =
                        Unsigned((2 * lane_numbers() + i) * (kBits - 4) - 4) & 31;
                    both[i] |= Int(rotated(words, right)) & kMask;
                }
            }
            for (int i = 0; i < 2; ++i)
                out[i] = kHasTable ? looked_up(group.scale, both[i]) : value_of(both[i], group);
        }
    }

private:
    NYBBLE_INLINE static Float looked_up(Float table, Int codes) {
        if constexpr (kHasTable) return lookup(&table, Unsigned(codes));
        return table;
    }

    NYBBLE_INLINE static Float value_of(Int codes, const Group& group) {
        if constexpr (kFolded) return fma(as_floats(codes), group.scale, group.zero);
        if constexpr (!kIsFloat)
            return fma(as_floats(codes) - group.zero, group.scale, group.offset);
        const Float level = lookup(kE2M1, Unsigned(codes));
        if constexpr (kTableSize == 16) return level * group.scale;
        return Float(Unsigned(level) | Unsigned(codes) >> 3 << 31) * group.scale;
    }

    NYBBLE_INLINE static Unsigned rotated(Unsigned words, Unsigned right) {
#ifdef NYBBLE_ISA_AVX512
        return Unsigned(_mm512_rorv_epi32(__m512i(words), __m512i(right)));
#else
        return words >> ((right + 4) & 31) << 4;
#endif
    }

    // Each lane gets the word that has the high bits of its pair.
    NYBBLE_INLINE static Unsigned high_words(const uint8_t* from) {
        constexpr int kPairBits = 2 * (kBits - 4), kBytes = kLanes * kPairBits / 8;
        uint32_t first = 0;
        std::memcpy(&first, from, std::min(kBytes, 4));
        Unsigned words = Unsigned{} + first;
        if constexpr (kBytes > 4)
            words = lane_numbers() < kLanes / 2 ? words : Unsigned{} + load_as<uint32_t>(from + 4);
        return words;
    }
};

// Calls body(decoder). Only the formats that have groups of 16 are built for them.
template <class Body> void with_decoder(const NybbleGroups& w, const Body& body) {
    if constexpr (kStepColumns > 16) {
        if (w.group_size == 16 && w.is_float) return body(GroupDecoder<4, true, true>{});
        if (w.group_size == 16) return body(GroupDecoder<6, false, true>{});
    }
    if (w.is_float)
        return w.bits == 4 ? body(GroupDecoder<4, true>{}) : body(GroupDecoder<8, true>{});
    if (w.bits == 4) return body(GroupDecoder<4, false>{});
    if (w.bits == 5) return body(GroupDecoder<5, false>{});
    if (w.bits == 6) return body(GroupDecoder<6, false>{});
    body(GroupDecoder<8, false>{});
}

// The product with a few rows of x, for one thread. `memory` has room for `floats_for(w)`.
class GroupProduct {
public:
    static constexpr int kRows = kRegisters / 8;  // of the weight, which share each load of x
    static constexpr int kBatch = 4;              // rows of x, which share each decoding
    using Tile = void (*)(const GroupedWeight&, const Factors&, int64_t, int64_t, const float*,
                          float (*)[kRows]);

    static int64_t floats_for(const GroupedWeight& w) {
        return Factors::floats_for(kRows * w.per_row());
    }

    // Formats differ in the order and the form in which they want x.
    enum Arrangement { kInHalves, kInLanes, kForTrellis, kArrangements };
    static Arrangement arrangement(const NybbleGroups& layout);

    // The floats from one arranged row of x to the next: whole steps, and scales or sums after
    // them. A tile may read one row more than there are.
    static int64_t arranged_size(int64_t columns) {
        return ceil_div(columns, 32 * kLanes) * (32 + 4) * kLanes;
    }

    // Puts a row of x into the order of the decoded vectors, rotated if the weight is. It may stay
    // in its place.
    static void arrange(const NybbleGroups& layout, const float* x, float* out);

    GroupProduct(const GroupedWeight& w, float* memory);

    // sums[b * stride + r] = x[b] . W[row + r].
    void multiply(int64_t row, int64_t rows, const float* x, int64_t batch, float* sums,
                  int64_t stride);

private:
    const GroupedWeight& w_;
    Factors factors_;
    Tile tiles_[kBatch];
    bool folds_ = false;
};

}  // namespace nybble
