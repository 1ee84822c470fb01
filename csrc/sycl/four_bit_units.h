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
        weights.fetch(row, column, columns, stored);
        unroll<kOwn>([&](int i) { words[i] = Whole::load<kWords>(first, i * (columns >> 3)); });
    }

    // Returns the values of one output for the lane's inputs of its first piece.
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
            unroll<kOwn * (kWords - 1)>([&](int i) { words[i % kOwn][i / kOwn] = words[i % kOwn][i / kOwn + 1]; });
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
        const auto codes_at = [&](int input) {
            return Codes(product.weights, output, input < inputs ? input : 0, columns);
        };
        const auto x_at = [&](int input) {
            typename Sums::Inputs pieces;
            const T* own = x + int64_t{first_row + line} * inputs + input;
            unroll<Sums::kRows / kLines>([&](int i) {
                const auto* words = reinterpret_cast<const uint32_t*>(own + int64_t{i * kLines} * inputs);
                pieces[i] = input < inputs && i * kLines + line < rows ? Whole::load<4>(words, 0) : Piece{};
            });
            return pieces;
        };
        Codes coming = codes_at(member * kStep + offset);
        auto next_x = x_at(member * kStep + offset);
        const Decoder<T, Weights> decode(worker, memory.input.table, product.weights.table);
        Sums sums(worker.sub_group(), memory.input.staging[member]);
#pragma nounroll
        for (int start = member * kStep; start < inputs; start += kTeam * kStep) {
            const int input = start + offset, next_input = input + kTeam * kStep;
#ifdef NO_AHEAD
            Codes codes = codes_at(input);
#else
            Codes codes = coming;
#endif
            typename Weights::Factors factors[kOwn];
            product.weights.factors_of(codes.stored, factors);
            unroll<kOwn>([&](int i) {
                if (input >= inputs) factors[i] = {};
            });
#if !defined(NO_AHEAD) && !defined(LATE)
            if (start + kTeam * kStep < inputs) coming = codes_at(next_input);
#endif
#ifdef UNROLLED
#pragma unroll
#else
#pragma nounroll
#endif
            for (int piece = 1; piece <= Codes::kWords; ++piece) {
                sums.stage(next_x, rows);
                if (piece < Codes::kWords || start + kTeam * kStep < inputs)
                next_x = x_at(piece < Codes::kWords ? input + piece * kPiece : next_input);
#ifdef LATE
                if (piece == 1 && start + kTeam * kStep < inputs) coming = codes_at(next_input);
#endif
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
