// How the lanes of the 4-bit product decode their weights, and hand them to the matrix units.
#pragma once

#include "sycl/four_bit_product.h"
#include "sycl/patch.h"

namespace nybble::on_units {

// The lanes that share outputs, and how many they share. Those lanes are called a line.
constexpr int kParts = 4, kOwn = 8;
// The neighbouring inputs that a lane multiplies at a time, and the words that hold their values.
constexpr int kPiece = 8;
using Piece = Pack<uint32_t, 4>;

// Gives the two weights of one byte of a word. All work-items construct it together.
template <class T, class Weights> class Decoder {
public:
    using Table = Pack<float, 16>;
    using Factors = typename Weights::Factors;

    template <class Worker>
    Decoder(const Worker& worker, Table& table, const Table& levels) : table_(table) {
        unroll<16>([&](int i) {
            if (worker.local_index() == i) table[i] = levels[i];
        });
        worker.barrier();
    }

    uint32_t operator()(uint32_t word, int byte, const Factors& first,
                        const Factors& second) const {
        const auto level = [&](int i) {
            return table_[word >> Weights::shift_of(2 * byte + i) & 15];
        };
        return bit_cast<uint32_t>(narrow_pair<T>(first(level(0)), second(level(1))));
    }

private:
    const Table& table_;
};

// A sub-group's sums for kRows of the batch. `stage` takes the lane's Piece of rows l, l + lines
// and so on, where l is its line, and `add` its Piece of each output. `store` writes kBand rows,
// with output i of line l in column i * lines + l.
template <class Units> class StagedSums {
public:
    static constexpr int kWidth = Units::kWidth, kRows = 32, kBand = Units::kM;
    static constexpr int kSubGroups = Units::kPacked ? 8 : 4, kResident = 256;
    // With its large register file, a vector engine of Intel's holds four sub-groups.
    static constexpr int kSubGroupsInUnit = Units::kPacked ? 4 : kResident / kWidth;
    static constexpr int kLines = kWidth / kParts, kAcross = kLines * kOwn / Units::kN;

    struct Staging {
        PanelOfA<Units, kRows, 4 * kParts> x;
        PanelOfB<Units, kLines * kOwn, 4 * kParts> weights;
    };

    StagedSums(sycl::sub_group lanes, Staging& staging)
        : lanes_(lanes), staging_(staging), patch_(lanes, 0, 0) {}

    using Inputs = Pack<Piece, kRows / kLines>;

    void stage(const Inputs& x, int rows) {
        const int lane = int(lanes_.get_local_linear_id());
        unroll<kRows / kLines>([&](int i) {
            if (i * kLines / kBand * kBand < rows)
                staging_.x.store(i * kLines + lane / kParts, lane % kParts * 4, x[i]);
        });
    }

    template <class OfWeights> void add(const OfWeights& of_weights, int rows) {
        const int lane = int(lanes_.get_local_linear_id());
        const int line = lane / kParts, word = lane % kParts * 4, bands = (rows - 1) / kBand + 1;
        unroll<kOwn>(
            [&](int i) { staging_.weights.store(i * kLines + line, word, of_weights(i)); });
        sycl::group_barrier(lanes_);
        patch_.template multiply<4 * kParts>(staging_.x, staging_.weights, bands);
        sycl::group_barrier(lanes_);
    }

    void store(int top, float* rows, int stride) {
        unroll<kRows / kBand * kAcross>([&](int i) {
            const int m = i / kAcross, n = i % kAcross;
            if (m * kBand == top) patch_.store(m, n, rows + n * Units::kN, stride);
        });
    }

private:
    sycl::sub_group lanes_;
    Staging& staging_;
    Patch<Units, kRows / kBand, kAcross> patch_;
};

}  // namespace nybble::on_units
