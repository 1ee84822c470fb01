// The 4-bit product on matrix units, for 16-bit inputs. Weights are rounded to that type, and sums
// are float32.
//
// A work-group owns some outputs for some rows of the batch, and deals steps of the inputs out to
// its sub-groups. These never wait for each other until their sums are joined, in a fixed order.
// Four lanes share eight outputs, and each has its own run of a step. The order of the inputs does
// not matter as long as x and the weight agree, so a lane reads only neighbours of both.
#pragma once

#include "sycl/four_bit_sums.h"

namespace nybble::on_units {

// What a lane has of a step: kWords words of codes from each of eight stored rows. Those rows are
// its outputs if the weight is transposed, and else its inputs.
template <class Weights, bool kTranspose> struct LaneCodes {
    static constexpr int kRun = kTranspose ? Weights::kRun : kPiece, kWords = kRun / kPiece;

    Pack<uint32_t, kWords> words[kOwn];
    typename Weights::Stored stored[kOwn];

    LaneCodes(const Weights& weights, int output, int input, int columns) {
        const int row = kTranspose ? output : input, column = kTranspose ? input : output;
        const auto* first = reinterpret_cast<const uint32_t*>(weights.packed) +
                            ((int64_t{row} * columns + column) >> 3);
        unroll<kOwn>([&](int i) { words[i] = Whole::load<kWords>(first, i * (columns >> 3)); });
        weights.fetch(row, column, columns, stored);
    }

    // Returns the values of one output for the lane's inputs from 8 * `piece` on.
    template <class Decoder, class Factors>
    Piece decoded(const Decoder& decode, const Factors& factors, int output, int piece) const {
        Piece values;
        unroll<4>([&](int i) {
            if constexpr (kTranspose) {
                values[i] = decode(words[output][piece], i, factors[output], factors[output]);
            } else {
                const auto nibbles = [&](int row) {
                    const uint32_t own = words[2 * i + row][0] >> Weights::shift_of(output % 2);
                    return (own & 0x0f0f0f0f) << Weights::shift_of(row);
                };
                values[i] =
                    decode(nibbles(0) | nibbles(1), output / 2, factors[2 * i], factors[2 * i + 1]);
            }
        });
        return values;
    }
};

template <class Units, bool kTranspose, class T, class Weights>
void multiply(const Queue& queue, const T* x, const ProductOf<Weights>& product) {
    using Sums = StagedSums<Units>;
    using Codes = LaneCodes<Weights, kTranspose>;
    constexpr int kLines = Sums::kWidth / kParts, kOutputs = kLines * kOwn;
    constexpr int kTeam = Sums::kSubGroups, kItems = kTeam * Sums::kWidth;
    constexpr int kStep = kParts * Codes::kRun, kStride = kOutputs + 4;
    union Memory {
        struct {
            Pack<float, 16> table;
            typename Sums::Staging staging[kTeam];
        } input;
        alignas(32) float sums[kTeam][Sums::kBand][kStride];
    };
    const int batch = int(product.sizes.batch), inputs = int(product.sizes.inputs);
    const int outputs = int(product.sizes.outputs), down = int(ceil_div(batch, Sums::kRows));
    const int columns = kTranspose ? inputs : outputs;

    const auto body = [=](WorkerOf<kItems, Sums::kWidth> worker) {
        Memory& memory = worker.template local<Memory>();
        const int member = worker.local_sub_group(), line = worker.lane() / kParts;
        const int first_row = int(worker.group_index()) % down * Sums::kRows;
        const int first_output = int(worker.group_index()) / down * kOutputs;
        const int rows = std::min(batch - first_row, Sums::kRows);
        // Lanes at the end move back, and those past the end of the inputs start again.
        const int output = std::min(first_output + line * kOwn, outputs - kOwn);
        const int offset = worker.lane() % kParts * Codes::kRun;
        const Decoder<T, Weights> decode(worker, memory.input.table, product.weights.table);
        Sums sums(worker.sub_group(), memory.input.staging[member]);
#pragma nounroll
        for (int start = member * kStep; start < inputs; start += kTeam * kStep) {
            const bool is_inside = start + offset < inputs;
            const Codes codes(product.weights, output, is_inside ? start + offset : 0, columns);
            typename Weights::Factors factors[kOwn];
            product.weights.factors_of(codes.stored, factors);
            unroll<kOwn>([&](int i) {
                if (!is_inside) factors[i] = {};
            });
            const T* own_x = x + int64_t{first_row} * inputs + start + offset;
            unroll<Codes::kWords>([&](int piece) {
                const auto of_x = [&](int row) {
                    const auto* words =
                        reinterpret_cast<const uint32_t*>(own_x + int64_t{row} * inputs);
                    return is_inside && row < rows ? Whole::load<4>(words, 4 * piece) : Piece{};
                };
                sums.add([&](int i) { return codes.decoded(decode, factors, i, piece); }, of_x,
                         rows);
            });
        }

#pragma nounroll
        for (int top = 0; top < rows; top += Sums::kBand) {
            worker.barrier();
            sums.store(top, memory.sums[member][0], kStride);
            worker.barrier();
#pragma nounroll
            for (int cell = worker.local_index(); cell < Sums::kBand * kOutputs; cell += kItems) {
                const int m = cell / kOutputs, n = cell % kOutputs, i = n % kOwn;
                const int wanted = first_output + n - i, found = std::min(wanted, outputs - kOwn);
                float sum = 0;
                unroll<kTeam>(
                    [&](int each) { sum += memory.sums[each][m][i * kLines + n / kOwn]; });
                if (top + m < rows && found + i >= wanted)
                    product.store(first_row + top + m, found + i, sum);
            }
        }
    };
    launch<kItems, Sums::kWidth, Sums::kResident>(queue, down * ceil_div(outputs, kOutputs), body);
}

// Returns false if this product cannot run on matrix units.
template <class T, class Weights>
bool try_multiply(const Queue& queue, const T* x, const ProductOf<Weights>& product,
                  bool transpose) {
    if constexpr (sizeof(T) == 2) {
        if (product.suits_matrix_units(x, transpose))
            return with_matrix_units<T>(queue, [&](auto units) {
                using Units = decltype(units);
                transpose ? multiply<Units, true>(queue, x, product)
                          : multiply<Units, false>(queue, x, product);
            });
    }
    return false;
}

}  // namespace nybble::on_units
