// What the kernels of the 4-bit product share.
#pragma once

#include "sycl/narrow.h"

namespace nybble {

// out = x * W + bias. `Weights` says how W is stored.
template <class Weights> struct ProductOf {
    ProductSizes sizes;
    Weights weights;
    Floats bias;
    WritableFloats out;

    void store(int64_t x_row, int64_t output, float sum) const {
        out.set(x_row * sizes.outputs + output, bias ? sum + bias[output] : sum);
    }
};

// NF4 and FP4: value = table[nibble] * scale of its block. The even element is in the high nibble.
struct BlockedNibbles {
    const uint8_t* packed;
    Scales scales;
    Pack<float, 16> table;

    static constexpr int shift_of(int element) { return 4 * (element ^ 1); }

    // A scale as it is stored. Fetching it waits for no other load.
    struct Stored {
        uint32_t bits;
        float outer;
    };

    struct Factors {
        float scale;

        float operator()(float level) const { return level * scale; }
    };

    Stored fetch(int row, int column, int columns) const {
        const int64_t block = (int64_t{row} * columns + column) >> scales.block_shift;
        if (!scales.nested()) return {bit_cast<uint32_t>(scales.plain(block))};
        return {static_cast<const uint8_t*>(scales.absmax)[block],
                scales.nested_absmax[block >> scales.group_shift]};
    }

    Factors factors_of(const Stored& stored) const {
        if (!scales.nested()) return {bit_cast<float>(stored.bits)};
        return {scales.nested_code[stored.bits] * stored.outer + *scales.nested_offset};
    }
};

}  // namespace nybble
