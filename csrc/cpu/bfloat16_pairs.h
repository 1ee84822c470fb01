// The 4-bit product in AVX-512 BF16, whose instruction multiplies two bfloat16 pairs in each lane
// and adds both products to a float32. Weights are rounded as dequantizing to bfloat16 rounds them.
// Subnormal values count as zero.
#pragma once

#include "cpu/four_bit_rows.h"

namespace nybble {

// `values` and then `more`, as bfloat16.
inline Unsigned rounded_pairs(Float values, Float more) {
    return Unsigned(_mm512_cvtne2ps_pbh(more, values));
}

inline Float multiply_pairs(Unsigned first, Unsigned second, Float sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(first), __m512bh(second));
}

// Each 16 bits of `indices` pick one of the 32 values of `table`, by their low five.
inline Unsigned lookup_pairs(Unsigned table, Unsigned indices) {
    return Unsigned(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
}

struct PairDecoder {
    Float table;

    explicit PairDecoder(const float* entries) : table(load(entries)) {}
};

NYBBLE_INLINE void decode_run(const PairDecoder& decoder, const uint8_t* packed, float scale,
                              BFloat16* out) {
    const Unsigned bytes = Unsigned(load_bytes(packed));
    const Float entries = decoder.table * scale;
    store_as(out, lookup_pairs(rounded_pairs(entries, entries), bytes >> 4 | bytes << 16));
}

// As NibbleDot. Both halves of a register hold the 32 packed bytes, and step `s` takes byte `s` of
// every two: its high nibble in the lower half, and its low nibble in the upper half.
class PairDot {
public:
    struct Weights {
        Unsigned steps[2];
    };
    using Activations = Weights;
    static constexpr int kMinOutputs = 1;
    static constexpr float kUnit = 1;

    explicit PairDot(const float* table) : table_(load(table)) {}

    static Activations prepare(const float* x) {
        return arrange(rounded_pairs(load(x), load(x + kLanes)),
                       rounded_pairs(load(x + 2 * kLanes), load(x + 3 * kLanes)));
    }

    static Activations arrange(Unsigned low, Unsigned high) {
        const Unsigned first = {0, 8, 16, 24, 32, 40, 48, 56, 1, 9, 17, 25, 33, 41, 49, 57};
        Activations prepared;
        for (int s = 0; s < 2; ++s) {
            const Unsigned order = (first + 2 * s) | (first + 2 * s + 4) << 16;
            prepared.steps[s] =
                Unsigned(_mm512_permutex2var_epi16(__m512i(low), __m512i(order), __m512i(high)));
        }
        return prepared;
    }

    template <int kScales> Weights decode(const uint8_t* packed, const float* scales) const {
        const Unsigned shifts = {4, 4, 4, 4, 4, 4, 4, 4, 0, 0, 0, 0, 0, 0, 0, 0};
        const Unsigned words = Unsigned(_mm512_broadcast_i64x4(load_as<__m256i>(packed)));
        // An index's fifth bit picks the scale, so with one scale it may be anything.
        const Unsigned table = rounded_pairs(table_ * scales[0], table_ * scales[kScales - 1]);
        const Unsigned fifth_bits = Unsigned(lane_numbers() & 4) * 0x40004;
        Weights weights;
        for (int s = 0; s < 2; ++s) {
            const Unsigned codes = words >> (shifts + 8 * s);
            weights.steps[s] =
                lookup_pairs(table, kScales == 1 ? codes : (codes & 0xf000f) | fifth_bits);
        }
        return weights;
    }

    static Float accumulate(const Weights& weights, const Activations& x, Float sum) {
        for (int s = 0; s < 2; ++s) sum = multiply_pairs(weights.steps[s], x.steps[s], sum);
        return sum;
    }

private:
    Float table_;
};

// As SingleFloats. A lane holds two neighbouring inputs, or the last one and a zero.
struct BFloat16Pairs {
    using Word = uint32_t;
    using Dot = PairDot;
    using Decoder = PairDecoder;
    static constexpr int kInputsInWord = 2;

    static int64_t max_batch_in_registers(const PackedProduct& p) {
        return batch_for_rows(p.inputs, 24, 192);  // measured on Zen 5
    }

    static Word word_at(const BFloat16* x, int64_t count) {
        return count > 1 ? load_as<Word>(x) : x->bits;
    }

    static Float multiply_add(Word weight, const Word* x, Float sum) {
        return multiply_pairs(Unsigned{} + weight, load_as<Unsigned>(x), sum);
    }

    static void decode_inputs(const PackedProduct& p, const Decoder& decoder, int64_t output,
                              int64_t input, int64_t count, Word* out) {
        if (count % 2) out[count / 2] = 0;
        p.weight.decode(decoder, output * p.inputs + input, count,
                        reinterpret_cast<BFloat16*>(out));
    }

    static void decode_outputs(const PackedProduct& p, const Decoder& decoder, int64_t output,
                               int64_t input, int64_t count, Word* out) {
        BFloat16 rows[2][kPanelOutputs] = {};
        for (int r = 0; r < 2 && input + r < p.inputs; ++r)
            p.weight.decode(decoder, (input + r) * p.outputs + output, count, rows[r]);
        for (int64_t j = 0; j < count; j += kLanes)
            store_as(out + j, load_words(rows[0] + j) | load_words(rows[1] + j) << 16);
    }
};

// As rows::FloatDecoder, for two stored rows: a lane holds one output of each.
class RowPairDecoder {
public:
    using Form = BFloat16Pairs;
    static constexpr int kWidth = kDotRun, kMaxBatch = 24;
    static int place_of(int j) { return (j % 4 ^ 1) * kLanes + j / 4; }

    explicit RowPairDecoder(const float* table) : table_(load(table)) {}

    void operator()(const rows::Strip& strip, int64_t row, int64_t tile, uint32_t* out) const {
        const Unsigned codes = load_words(strip.codes_at(row, tile * kWidth / 2)) |
                               load_words(strip.codes_at(row + 1, tile * kWidth / 2)) << 16;
        const Unsigned table = rounded_pairs(table_ * strip.scale_of(row, tile),
                                             table_ * strip.scale_of(row + 1, tile));
        for (int s = 0; s < 4; ++s)
            store_as(out + s * kLanes, lookup_pairs(table, (codes >> 4 * s & 0xf000f) | 16 << 16));
    }

private:
    Float table_;
};

}  // namespace nybble
