// A product with a packed 4-bit weight, and the form in which its kernels multiply.
#pragma once

#include "cpu/four_bit.h"
#include "cpu/products.h"

namespace nybble {

struct PackedProduct {
    PackedTensor weight;
    int64_t batch, inputs, outputs;
    bool transpose;
    const float* bias;  // zeros where there is none
    int threads;
};

inline bool has_short_blocks(const PackedProduct& p) {
    return (1 << p.weight.scales.block_shift) < kDotRun;
}

// Finishing an output costs about as much as this many more inputs would.
constexpr int kInputsForOutput = 96;

constexpr int kStrip = 12;  // outputs that are decoded together
constexpr int kPanelOutputs = 8 * kStrip;

// The batch beyond which the panels are faster. Ever longer rows come near to `limit`; short ones
// pay more for summing the lanes of each output, which costs as much as `inputs_for_sum` inputs.
inline int64_t batch_for_rows(int64_t inputs, int limit, int inputs_for_sum) {
    const int64_t batch = limit * inputs / (inputs + inputs_for_sum);
    // A panel of one vector costs less than those that `limit` was measured against.
    return batch <= kLanes && limit > kLanes ? batch * 2 / 3 : batch;
}

// A form says what a 32-bit lane holds of x and of W: here, one float32. The other form is in
// bfloat16_pairs.h.
struct SingleFloats {
    using Word = float;
    using Dot = NibbleDot;
    using Decoder = NibbleDecoder;
    static constexpr int kInputsInWord = 1;

    static int64_t max_batch_in_registers(const PackedProduct& p) {
        return batch_for_rows(p.inputs, Dot::kMaxBatch + 1, 6 * kLanes);  // measured on Zen 4
    }

    // The word that begins at `x`, where `count` inputs are left.
    template <class T> static Word word_at(const T* x, int64_t) { return to_float(*x); }

    static Float multiply_add(Word weight, const Word* x, Float sum) {
        return fma(broadcast(weight), load(x), sum);
    }

    // Of a transposed product: the words of `count` inputs of one output.
    static void decode_inputs(const PackedProduct& p, const Decoder& decoder, int64_t output,
                              int64_t input, int64_t count, Word* out) {
        p.weight.decode(decoder, output * p.inputs + input, count, out);
    }

    // Of the other product: one word of each of `count` outputs, at most a panel's.
    static void decode_outputs(const PackedProduct& p, const Decoder& decoder, int64_t output,
                               int64_t input, int64_t count, Word* out) {
        p.weight.decode(decoder, input * p.outputs + output, count, out);
    }
};

}  // namespace nybble
