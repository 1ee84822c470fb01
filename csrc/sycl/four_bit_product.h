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

    // For 16-bit inputs. Python's planner knows these terms too.
    template <class T> bool suits_matrix_units(const T* x, bool transpose) const {
        const auto [batch, inputs, outputs] = sizes;
        return std::min(inputs, outputs) >= 8 && inputs % 8 == 0 &&
               (transpose ? inputs : outputs) % Weights::kRun == 0 &&
               std::max({batch, inputs, outputs}) < 1 << 30 && is_aligned<8>(x) &&
               is_aligned<Weights::kRun / 2>(weights.packed);
    }

    void store(int64_t x_row, int64_t output, float sum) const {
        out.set(x_row * sizes.outputs + output, bias ? sum + bias[output] : sum);
    }
};

// NF4 and FP4: value = table[nibble] * scale of its block. The even element is in the high nibble.
struct BlockedNibbles {
    const uint8_t* packed;
    Scales scales;
    Pack<float, 16> table;

    static constexpr int kRun = 32;  // so many neighbours in a row always share their factors

    static constexpr int shift_of(int element) { return 4 * (element ^ 1); }

    // A scale as it is stored. Fetching it waits for no other load.
    struct Stored {
        float scale;    // if scales are nested, that of their group
        uint32_t code;  // and the block's own
    };

    struct Factors {
        float scale;

        float operator()(float level) const { return level * scale; }
    };

    // Those of N rows from `row` on. With one branch for all, their loads overlap.
    template <int N> void fetch(int row, int column, int columns, Stored (&stored)[N]) const {
        const auto at = [&](int i) {
            return int64_t{row} * columns + column + int64_t{i} * columns;
        };
        const bool nested = scales.nested();
        const auto* floats =
            nested ? scales.nested_absmax : static_cast<const float*>(scales.absmax);
        const int shift = scales.block_shift + (nested ? scales.group_shift : 0);
        unroll<N>([&](int i) { stored[i] = {floats[at(i) >> shift], 0}; });
        if (!nested) return;
        const auto* codes = static_cast<const uint8_t*>(scales.absmax);
        unroll<N>([&](int i) { stored[i].code = codes[at(i) >> scales.block_shift]; });
    }

    template <int N> void factors_of(const Stored (&stored)[N], Factors (&factors)[N]) const {
        if (!scales.nested()) return unroll<N>([&](int i) { factors[i] = {stored[i].scale}; });
        unroll<N>([&](int i) {
            factors[i] = {scales.nested_code[stored[i].code] * stored[i].scale +
                          *scales.nested_offset};
        });
    }
};

}  // namespace nybble
