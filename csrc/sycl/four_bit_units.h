// The 4-bit product on matrix units, for 16-bit inputs. Weights are rounded to that type, and sums
// are float32.
//
// A work-group computes up to 64 x 64 results, 128 inputs a step. It decodes the step's weights
// into local memory, and multiplies them while it fetches the next. Teams of sub-groups each take a
// part of a step; their sums are joined at the end, in a fixed order.
#pragma once

#include "sycl/four_bit_product.h"
#include "sycl/patch.h"

namespace nybble::on_units {

constexpr int kSide = 64, kDepth = 128, kWords = kDepth / 2;
// The batch is taken in bands of so many rows, and bands past its end cost nothing.
constexpr int kBand = 16, kBands = kSide / kBand;
// The neighbours in a stored row that are decoded together. They share their factors.
constexpr int kRunWeights = 16;

// A work-item's two runs of a step. They follow each other along the inputs: in one stored row if
// the weight is transposed, and else in two.
template <class Weights> class WeightShare {
public:
    WeightShare(const ProductOf<Weights>& product, bool transpose, int first_output, int item)
        : weights_(product.weights), transpose_(transpose), inputs_(int(product.sizes.inputs)),
          outputs_(int(product.sizes.outputs)) {
        // Neighbouring lanes take neighbouring lines, which lie in different banks.
        const int line = item % 16 + item / 64 * 16, quarter = item / 16 % 4;
        column_ = transpose ? line : quarter * kRunWeights;
        word_ = transpose ? quarter * kRunWeights : line;
        output_ = std::min(first_output + column_, outputs_ - (transpose ? 1 : kRunWeights));
    }

    void fetch(int start) {
        unroll<2>([&](int run) {
            const int input = start + 2 * word_ + run * (transpose_ ? kRunWeights : 1);
            const int inside = input < inputs_ ? input : 0;
            const int row = transpose_ ? output_ : inside, column = transpose_ ? inside : output_;
            const int columns = transpose_ ? inputs_ : outputs_;
            codes_[run] = Whole::load<2>(reinterpret_cast<const uint32_t*>(weights_.packed),
                                         (int64_t{row} * columns + column) >> 3);
            stored_[run] = weights_.fetch(row, column, columns);
        });
    }

    template <class T, class Operand>
    void deliver(Operand& panel, const Pack<float, 16>& table, int start) const {
        const typename Weights::Factors factors[] = {weights_.factors_of(stored_[0]),
                                                     weights_.factors_of(stored_[1])};
        const auto word_of = [&](int first_run, int first, int second_run, int second) {
            const auto weight = [&](int run, int i) {
                return factors[run](table[codes_[run][i / 8] >> Weights::shift_of(i % 8) & 15]);
            };
            return bit_cast<uint32_t>(
                narrow_pair<T>(weight(first_run, first), weight(second_run, second)));
        };
        if (transpose_) {
            unroll<4>([&](int piece) {
                const int run = piece / 2, word = word_ + 4 * piece;
                Pack<uint32_t, 4> four{};
                if (start + 2 * word < inputs_) {
                    unroll<4>([&](int i) {
                        const int first = piece % 2 * 8 + 2 * i;
                        four[i] = word_of(run, first, run, first + 1);
                    });
                }
                panel.store(column_, word, four);
            });
        } else {
            const bool inside = start + 2 * word_ < inputs_;
            uint32_t* first = panel.words + panel.place(column_, word_);
            unroll<kRunWeights>([&](int i) {
                const uint32_t word = word_of(0, i, 1, i);
                first[panel.place(i, 0)] = inside ? word : 0;
            });
        }
    }

private:
    const Weights& weights_;
    const bool transpose_;
    const int inputs_, outputs_;
    int column_, word_, output_;
    Pack<uint32_t, 2> codes_[2];
    typename Weights::Stored stored_[2];
};

// A work-item's 16 bytes of each band of x. What lies past the ends is zero.
template <class T> class InputShare {
public:
    InputShare(const T* x, int rows, int inputs, int item)
        : x_(x), rows_(rows), inputs_(inputs), row_(item / 16), word_(item % 16 * 4) {}

    void fetch(int start) {
        unroll<kBands>([&](int band) {
            const int row = band * kBand + row_, input = start + 2 * word_;
            pieces_[band] = {};
            if (row < rows_ && input < inputs_)
                pieces_[band] = Whole::load<4>(
                    reinterpret_cast<const uint32_t*>(x_ + int64_t{row} * inputs_ + input), 0);
        });
    }

    template <class Operand> void deliver(Operand& panel) const {
        unroll<kBands>([&](int band) {
            if (band * kBand < rows_) panel.store(band * kBand + row_, word_, pieces_[band]);
        });
    }

private:
    const T* x_;
    const int rows_, inputs_, row_, word_;
    Pack<uint32_t, 4> pieces_[kBands];
};

template <class Units, class T, class Weights>
void multiply(const Queue& queue, const T* x, const ProductOf<Weights>& product, bool transpose) {
    // A wider patch would not leave NVIDIA's registers room for what is being fetched.
    constexpr int kAcross = Units::kPacked ? 2 : 1, kPatchColumns = kAcross * Units::kN;
    constexpr int kPatchesAcross = kSide / kPatchColumns, kPatchesDown = kBand / Units::kM;
    constexpr int kTeams = kTileItems / Units::kWidth / (kPatchesDown * kPatchesAcross);
    struct Panels {
        PanelOfA<Units, kSide, kWords> x;
        PanelOfB<Units, kSide, kWords> weights;
    };
    struct Memory {
        union {
            Panels panels;
            float sums[kTeams][kBand][kSide];
        };
        Pack<float, 16> table;
    };
    const int batch = int(product.sizes.batch), inputs = int(product.sizes.inputs);
    const int outputs = int(product.sizes.outputs), down = int(ceil_div(batch, kSide));

    const auto body = [=](WorkerOf<kTileItems, Units::kWidth> worker) {
        Memory& memory = worker.template local<Memory>();
        const int item = worker.local_index(), patch_index = worker.local_sub_group();
        const int first_row = int(worker.group_index()) % down * kSide;
        const int first_output = int(worker.group_index()) / down * kSide;
        const int rows = std::min(batch - first_row, kSide), bands = (rows + kBand - 1) / kBand;
        unroll<16>([&](int i) {
            if (item == i) memory.table[i] = product.weights.table[i];
        });

        const int team = patch_index / (kPatchesDown * kPatchesAcross);
        const int row = patch_index / kPatchesAcross % kPatchesDown * Units::kM;
        const int column = patch_index % kPatchesAcross * kPatchColumns;
        Patch<Units, kBands, kAcross, kBand> patch(worker.sub_group(), row, column);
        WeightShare<Weights> of_weights(product, transpose, first_output, item);
        InputShare<T> of_x(x + int64_t{first_row} * inputs, rows, inputs, item);
#pragma nounroll
        for (int start = -kDepth; start < inputs; start += kDepth) {
            if (start >= 0) {
                of_x.deliver(memory.panels.x);
                of_weights.template deliver<T>(memory.panels.weights, memory.table, start);
            }
            of_weights.fetch(start + kDepth);
            of_x.fetch(start + kDepth);
            worker.barrier();
            patch.template multiply<kWords / kTeams>(memory.panels.x, memory.panels.weights,
                                                     team * (kWords / kTeams),
                                                     start >= 0 ? bands : 0);
            worker.barrier();
        }

#pragma nounroll
        for (int band = 0; band < bands; ++band) {
            unroll<kBands * kAcross>([&](int i) {
                const int m = i / kAcross, n = i % kAcross;
                if (m == band)
                    patch.store(m, n, &memory.sums[team][row][column + n * Units::kN], kSide);
            });
            worker.barrier();
#pragma nounroll
            for (int cell = item; cell < kBand * kSide; cell += kTileItems) {
                const int m = cell / kSide, n = cell % kSide;
                float sum = memory.sums[0][m][n];
                unroll<kTeams - 1>([&](int other) { sum += memory.sums[other + 1][m][n]; });
                if (band * kBand + m < rows && first_output + n < outputs)
                    product.store(first_row + band * kBand + m, first_output + n, sum);
            }
            worker.barrier();
        }
    };
    launch<kTileItems, Units::kWidth, 512>(queue, down * ceil_div(outputs, kSide), body);
}

// Returns false if this product cannot run on matrix units. Python's planner knows these terms too.
template <class T, class Weights>
bool try_multiply(const Queue& queue, const T* x, const ProductOf<Weights>& product,
                  bool transpose) {
    if constexpr (sizeof(T) == 2) {
        const auto [batch, inputs, outputs] = product.sizes;
        if (inputs > 0 && inputs % 8 == 0 && (transpose ? inputs : outputs) % kRunWeights == 0 &&
            std::max({batch, inputs, outputs}) < 1 << 30 && is_aligned<8>(x) &&
            is_aligned<8>(product.weights.packed))
            return with_matrix_units<T>(queue, [&](auto units) {
                multiply<decltype(units)>(queue, x, product, transpose);
            });
    }
    return false;
}

}  // namespace nybble::on_units
