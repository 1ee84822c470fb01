// The frame of a product on matrix units.
//
// A work-group holds a panel of each operand in local memory, and each of its sub-groups sums one
// patch of the tile from them. Which lane holds which element of a fragment is unspecified, so
// operands and results all pass through local memory.
#pragma once

#include "sycl/matrices.h"

namespace nybble {

// A panel has kWords words for each row of a, or for each column of b. Intel's units load a
// fragment fastest from one unbroken stretch, and NVIDIA's from rows that begin in different banks.
// kStride leads from one line of a fragment to the next.

// Row-major slabs that are kSlabWords deep.
template <int kRows, int kWords, int kSlabWords, int kRowPadding = 0> struct alignas(32) Panel {
    static constexpr int kStride = kSlabWords + kRowPadding, kSlabPitch = kRows * kStride + 8;
    static_assert(kStride % 4 == 0, "NVIDIA's units need a multiple of 16 bytes");

    uint32_t words[kWords / kSlabWords * kSlabPitch];

    static int place(unsigned row, unsigned word) {
        return word / kSlabWords * kSlabPitch + row * kStride + word % kSlabWords;
    }

    void store(int row, int word, const Pack<uint32_t, 4>& four) {
        Whole::store(words, place(row, word), four);
    }
};

// Strips of kStripColumns columns, in which a line has one word of each.
template <int kColumns, int kWords, int kStripColumns> struct alignas(32) PackedPanel {
    static constexpr int kStride = kStripColumns;

    uint32_t words[kColumns * kWords];

    static int place(unsigned column, unsigned word) {
        return (column / kStride * kWords + word) * kStride + column % kStride;
    }

    void store(int column, int word, const Pack<uint32_t, 4>& four) {
        unroll<4>([&](int i) { words[place(column, word) + i * kStride] = four[i]; });
    }
};

template <class Units, int kRows, int kWords>
using PanelOfA = std::conditional_t<Units::kPacked, Panel<kRows, kWords, Units::kWords>,
                                    Panel<kRows, kWords, kWords, 4>>;
template <class Units, int kColumns, int kWords>
using PanelOfB = std::conditional_t<Units::kPacked, PackedPanel<kColumns, kWords, Units::kN>,
                                    PanelOfA<Units, kColumns, kWords>>;

// kDown x kAcross fragments of sums.
template <class Units, int kDown, int kAcross> class Patch {
public:
    Patch(sycl::sub_group lanes, int row, int column) : lanes_(lanes), row_(row), column_(column) {
        unroll<kDown * kAcross>([&](int i) { Units::clear(lanes_, sums_[i]); });
    }

    // Adds the products over kWords words, in the first `down` rows of fragments.
    template <int kWords, class OfA, class OfB>
    void multiply(const OfA& of_a, const OfB& of_b, int down = kDown) {
        constexpr int kTurns = kWords / Units::kWords;
#pragma unroll(Units::kIsTwin ? 1 : kTurns)
        for (int turn = 0; turn < kTurns; ++turn) {
            const int word = turn * Units::kWords;
            typename Units::B b[kAcross];
            unroll<kAcross>(
                [&](int n) { Units::load(lanes_, b[n], of_b, column_ + n * Units::kN, word); });
            unroll<kDown>([&](int m) {
                if (m >= down) return;
                typename Units::A a;
                Units::load(lanes_, a, of_a, row_ + m * Units::kM, word);
                unroll<kAcross>(
                    [&](int n) { Units::add_product(lanes_, sums_[m * kAcross + n], a, b[n]); });
            });
        }
    }

    // Writes one fragment to local memory.
    void store(int m, int n, typename Units::Sum* rows, int stride) {
        Units::store(lanes_, sums_[m * kAcross + n], rows, stride);
    }

private:
    sycl::sub_group lanes_;
    int row_, column_;
    typename Units::Sums sums_[kDown * kAcross];
};

}  // namespace nybble
