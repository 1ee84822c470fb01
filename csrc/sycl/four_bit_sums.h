// How the lanes of the 4-bit product decode their weights, and hand them to the matrix units.
//
// There are two ways of each. The first is portable. The second is for NF4 and FP4 on NVIDIA's
// GPUs, which say which lane holds which element of a fragment.
#pragma once

#include "sycl/four_bit_product.h"
#include "sycl/patch.h"

namespace nybble::on_units {

// The lanes that share outputs, and how many they share. Those lanes are called a line.
constexpr int kParts = 4, kOwn = 8;
// The neighbouring inputs that a lane multiplies at a time, and the words that hold their values.
constexpr int kPiece = 8;
using Piece = Pack<uint32_t, 4>;

// A decoder gives the two weights of one byte of a word. All work-items construct it together.
template <class T, class Weights> class ExactDecoder {
public:
    using Table = Pack<float, 16>;
    using Factors = typename Weights::Factors;

    template <class Worker>
    ExactDecoder(const Worker& worker, Table& table, const Table& levels) : table_(table) {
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

// One lookup and one product for both weights. The levels and the scale are rounded too.
template <class T> class PairDecoder {
public:
    using Table = Quad[256][8];  // with a copy in every bank
    using Factors = BlockedNibbles::Factors;

    template <class Worker>
    PairDecoder(const Worker& worker, Table& table, const Pack<float, 16>& levels)
        : first_(local_address(table) + 4 * worker.lane()) {
        const LaneTable level(worker, levels);
        unroll<256 * 8 / Worker::kSize>([&](int turn) {
            const int at = turn * Worker::kSize + worker.local_index(), byte = at / 8;
            table[byte][at % 8] = bit_cast<uint32_t>(narrow_pair<T>(level[byte >> 4], level[byte]));
        });
        worker.barrier();
    }

    uint32_t operator()(uint32_t word, int byte, const Factors& first,
                        const Factors& second) const {
        const auto scales = bit_cast<uint32_t>(narrow_pair<T>(first.scale, second.scale));
        return multiply_pairs<T>(look_up(word, byte, sizeof(Quad[8]), first_), scales);
    }

private:
    const uint32_t first_;
};

// A sub-group's sums for kRows of the batch. `add` takes the lane's Pieces, as functions of its
// output and of a row of the batch. `store` writes kBand rows, with output i of line l in column
// i * lines + l.
template <class Units> class StagedSums {
public:
    static constexpr int kWidth = Units::kWidth, kRows = 32, kBand = Units::kM;
    static constexpr int kSubGroups = Units::kPacked ? 8 : 4, kResident = 256, kLongestRun = 32;
    static constexpr int kLines = kWidth / kParts, kAcross = kLines * kOwn / Units::kN;

    struct Staging {
        PanelOfA<Units, kRows, 4 * kParts> x;
        PanelOfB<Units, kLines * kOwn, 4 * kParts> weights;
    };

    StagedSums(sycl::sub_group lanes, Staging& staging)
        : lanes_(lanes), staging_(staging), patch_(lanes, 0, 0) {}

    template <class OfWeights, class OfX>
    void add(const OfWeights& of_weights, const OfX& of_x, int rows) {
        const int lane = int(lanes_.get_local_linear_id());
        const int line = lane / kParts, word = lane % kParts * 4, bands = (rows - 1) / kBand + 1;
#pragma nounroll
        for (int top = 0; top < rows; top += kBand) {
            unroll<kBand / kLines>([&](int i) {
                const int row = top + i * kLines + line;
                staging_.x.store(row, word, of_x(row));
            });
        }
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

// The weights are the left operand, so that a small batch fills only eight columns.
template <class T, int kBatch, bool kTranspose> class NvidiaSums {
public:
    static constexpr int kWidth = 32, kRows = kBatch, kBand = 8;
    // The input's gradient has few outputs and many inputs, as a rule.
    static constexpr int kSubGroups = kRows > 16 || kTranspose ? 8 : 16;
    static constexpr int kResident = kRows > 16 ? 256 : 512;

    // Longer runs of weights load faster, but those of x then load more slowly and need registers.
    static constexpr int kLongestRun = kRows == 8 ? 32 : 16;

    struct Staging {};

    NvidiaSums(sycl::sub_group lanes, Staging&) : lane_(int(lanes.get_local_linear_id())) {}

    template <class OfWeights, class OfX>
    void add(const OfWeights& of_weights, const OfX& of_x, int) {
        Piece x[kRows / kBand];
        unroll<kRows / kBand>([&](int band) { x[band] = of_x(band * kBand + lane_ / kParts); });
        unroll<kOwn / 2>([&](int tile) {
            const Piece upper = of_weights(2 * tile), lower = of_weights(2 * tile + 1);
            unroll<kRows / kBand * 2>([&](int i) {
                const int band = i % (kRows / kBand), at = i / (kRows / kBand) * 2;
                add_product<T>(sums_[band][tile],
                               {{upper[at], lower[at], upper[at + 1], lower[at + 1]}}, x[band][at],
                               x[band][at + 1]);
            });
        });
    }

    void store(int top, float* rows, int stride) const {
        float* own = rows + lane_ % kParts * 2 * stride + lane_ / kParts;
        unroll<kRows / kBand>([&](int band) {
            if (band * kBand != top) return;
            unroll<2 * kOwn>(
                [&](int i) { own[i % 2 * stride + i / 2 * 8] = sums_[band][i / 4][i % 4]; });
        });
    }

private:
    const int lane_;
    Pack<float, 4> sums_[kRows / kBand][kOwn / 2] = {};
};

}  // namespace nybble::on_units
