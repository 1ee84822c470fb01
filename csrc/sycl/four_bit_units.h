// The 4-bit product on matrix units, for 16-bit inputs. Weights are rounded to that type, and sums
// are float32.
//
// A work-group deals steps of its inputs out to its sub-groups. These load ahead, and never
// wait for each other until their sums are joined, in a fixed order.
// Four lanes share eight outputs, and each has its own run of a step. The order of the inputs does
// not matter as long as x and the weight agree, so a lane reads only neighbours of both.
#pragma once

#include "sycl/four_bit_grid.h"
#include "sycl/four_bit_sums.h"

namespace nybble::on_units {

// What a lane has of a step: kWords words of codes from each of eight stored rows. Those rows are
// its outputs if the weight is transposed, and else its inputs.
template <class Weights, bool kTranspose> struct LaneCodes {
    static constexpr int kRun = kTranspose ? Weights::kRun : kPiece, kWords = kRun / kPiece;

    Pack<uint32_t, kWords> words[kOwn];
    typename Weights::Stored stored[kOwn];

    LaneCodes() = default;
    LaneCodes(const Weights& weights, int output, int input, int columns) {
        const int row = kTranspose ? output : input, column = kTranspose ? input : output;
        const auto* first = reinterpret_cast<const uint32_t*>(weights.packed) +
                            ((int64_t{row} * columns + column) >> 3);
        weights.fetch(row, column, columns, stored);
        unroll<kOwn>([&](int i) { words[i] = Whole::load<kWords>(first, i * (columns >> 3)); });
    }

    // Returns the values of one output for the lane's next 8 inputs.
    template <class Decoder, class Factors>
    Piece decoded(const Decoder& decode, const Factors& factors, int output) const {
        Piece values;
        unroll<4>([&](int i) {
            if constexpr (kTranspose) {
                values[i] = decode(words[output][0], i, factors[output], factors[output]);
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

    void drop_piece() {
        if constexpr (kWords > 1)
            unroll<kOwn*(kWords - 1)>(
                [&](int i) { words[i % kOwn][i / kOwn] = words[i % kOwn][i / kOwn + 1]; });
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
    const int inputs = int(product.sizes.inputs), outputs = int(product.sizes.outputs);
    const int columns = kTranspose ? inputs : outputs;
    const Grid grid(product.sizes, Sums::kRows, kOutputs, kTeam * kStep,
                    queue.compute_units * Sums::kSubGroupsInUnit / kTeam);

    const auto body = [=](WorkerOf<kItems, Sums::kWidth> worker) {
        Memory& memory = worker.template local<Memory>();
        const Grid::Place place = grid.place_of(worker.group_index());
        const int member = worker.local_sub_group(), line = worker.lane() / kParts;
        const int rows = place.rows, end = place.end_of_inputs;
        // Lanes at the end move back, and those past the end of the inputs start again.
        const int output = std::min(place.first_output + line * kOwn, outputs - kOwn);
        const int offset = worker.lane() % kParts * Codes::kRun;
        const auto codes_at = [&](int input) {
            return Codes(product.weights, output, input < end ? input : 0, columns);
        };
        const auto x_at = [&](int input) {
            typename Sums::Inputs pieces;
            const T* own = x + int64_t{place.first_row + line} * inputs + input;
            unroll<Sums::kRows / kLines>([&](int i) {
                const auto* words =
                    reinterpret_cast<const uint32_t*>(own + int64_t{i * kLines} * inputs);
                const bool is_inside = input < end && i * kLines + line < rows;
                pieces[i] = is_inside ? Whole::load<4>(words, 0) : Piece{};
            });
            return pieces;
        };
        const int first = place.first_input + member * kStep;
        // Intel's GPUs have no registers for a second step of a transposed weight, which is longer.
        Codes next_codes = kTranspose ? Codes() : codes_at(first + offset);
        auto next_x = x_at(first + offset);
        const Decoder<T, Weights> decode(worker, memory.input.table, product.weights.table);
        Sums sums(worker.sub_group(), memory.input.staging[member]);
#pragma nounroll
        for (int start = first; start < end; start += kTeam * kStep) {
            const int input = start + offset, next_input = input + kTeam * kStep;
            const bool goes_on = start + kTeam * kStep < end;
            Codes codes = kTranspose ? codes_at(input) : next_codes;
            typename Weights::Factors factors[kOwn];
            product.weights.factors_of(codes.stored, factors);
            unroll<kOwn>([&](int i) {
                if (input >= end) factors[i] = {};
            });
            if (!kTranspose && goes_on) next_codes = codes_at(next_input);
            // Unrolled, this is a tenth faster, but drivers take much longer to compile it.
#pragma nounroll
            for (int piece = 1; piece <= Codes::kWords; ++piece) {
                const bool is_last = piece == Codes::kWords;
                sums.stage(next_x, rows);
                if (!is_last || goes_on)
                    next_x = x_at(is_last ? next_input : input + piece * kPiece);
                sums.add([&](int i) { return codes.decoded(decode, factors, i); }, rows);
                codes.drop_piece();
            }
        }

#pragma nounroll
        for (int top = 0; top < rows; top += Sums::kBand) {
            worker.barrier();
            sums.store(top, memory.sums[member][0], kStride);
            worker.barrier();
#pragma nounroll
            for (int cell = worker.local_index(); cell < Sums::kBand * kOutputs; cell += kItems) {
                const int m = cell / kOutputs, n = cell % kOutputs, i = n % kOwn;
                const int wanted = place.first_output + n - i,
                          found = std::min(wanted, outputs - kOwn);
                float sum = 0;
                unroll<kTeam>(
                    [&](int each) { sum += memory.sums[each][m][i * kLines + n / kOwn]; });
                if (top + m >= rows || found + i < wanted) continue;
                const int64_t row = place.first_row + top + m;
                if (place.share_sums)
                    place.share_sums[row * outputs + found + i] = sum;
                else
                    product.store(row, found + i, sum);
            }
        }
    };
    launch<kItems, Sums::kWidth, Sums::kResident>(queue, grid.groups(), body);
    grid.add_shares(queue, product);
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
