// The product with NF4 and FP4 weights on NVIDIA's tensor cores, for 16-bit inputs.
//
// The weights are the left operand, so that a small batch fills only eight columns. x goes straight
// to registers, a round ahead. Sums are float32, and those of the warps are added in a fixed order.
#pragma once

#include "sycl/four_bit_grid.h"
#include "sycl/nvidia/four_bit_ring.h"

namespace nybble::nvidia::four_bit {

using Product = ProductOf<BlockedNibbles>;

constexpr int kBand = 8;  // rows of the batch

// A warp's sums for its 64 outputs.
template <class T, int kBatch> class Sums {
public:
    using Inputs = Pack<Piece, kBatch / kBand>;

    void add(int half, const Pack<Piece, 4>& weights, const Inputs& x) {
        unroll<2 * 2 * kBatch / kBand>([&](int i) {
            const int tile = i % 2, band = i / 2 % (kBatch / kBand),
                      at = i / (2 * kBatch / kBand) * 2;
            const Piece &upper = weights[2 * tile], &lower = weights[2 * tile + 1];
            add_product<T>(sums_[band][half][tile],
                           {{upper[at], lower[at], upper[at + 1], lower[at + 1]}}, x[band][at],
                           x[band][at + 1]);
        });
    }

    void store(int band, int lane, float* rows, int stride) const {
        unroll<4>([&](int i) {
            const int half = i / 2, odd = i % 2;
            const auto& [first, second] = sums_[band][half];
            Whole::store<4>(rows, (lane % 4 * 2 + odd) * stride + 32 * half + lane / 4 * 4,
                            {{first[odd], first[2 + odd], second[odd], second[2 + odd]}});
        });
    }

private:
    Pack<float, 4> sums_[kBatch / kBand][2][2] = {};
};

template <class Tiles, class T>
void multiply_in(const Queue& queue, const T* x, const Product& product) {
    constexpr int kBatch = Tiles::kBatch, kInputs = Tiles::kInputs, kOutputs = Tiles::kOutputs;
    constexpr int kJoined = std::min(kBatch, 32), kStride = kOutputs + 4;
    using Weights = Ring<T, Tiles>;
    union Memory {
        typename Weights::Memory weights;
        float sums[Tiles::kDeep][kJoined][kStride];
    };
    const int inputs = int(product.sizes.inputs), outputs = int(product.sizes.outputs);
    const Grid grid(product.sizes, kBatch, kOutputs, kInputs,
                    queue.compute_units * Tiles::kResidentGroups);

    const auto body = [=](Worker worker, Memory& memory) {
        const Grid::Place place = grid.place_of(worker.group_index());
        const int rows = place.rows, end = place.end_of_inputs, lane = worker.lane();
        const int depth = worker.local_sub_group() / Tiles::kAcross;
        const int warps_output = worker.local_sub_group() % Tiles::kAcross * kWarpOutputs;
        const int warps_input = depth * Tiles::kTurns * 32;

        Weights weights(worker, memory.weights, product, place.first_output, end);
        Pack<typename Sums<T, kBatch>::Inputs, Tiles::kTurns> coming;
        const auto request_round = [&](int slot, int start) {
            weights.request(slot, start);
            const int input = start + warps_input + lane % 4 * 8;
            const T* own = x + int64_t{place.first_row + lane / 4} * inputs + input;
            unroll<Tiles::kTurns * kBatch / kBand>([&](int i) {
                const int turn = i % Tiles::kTurns, top = i / Tiles::kTurns * kBand;
                const auto* words = reinterpret_cast<const uint32_t*>(own + int64_t{top} * inputs);
                const bool is_inside = input + 32 * turn < end && top + lane / 4 < rows;
                coming[turn][top / kBand] = is_inside ? Whole::load<4>(words, 16 * turn) : Piece{};
            });
        };
        request_round(0, place.first_input);
        weights.fill_tables();

        Sums<T, kBatch> sums;
#pragma nounroll
        for (int start = place.first_input, slot = 0; start < end; start += kInputs, slot ^= 1) {
            weights.await(slot);
            const auto held = coming;
            // Without this branch, the assembler makes the round wait for the next one's loads.
            if (start + kInputs < end) request_round(slot ^ 1, start + kInputs);
            unroll<2 * Tiles::kTurns>([&](int i) {
                const int turn = i / 2, half = i % 2;
                sums.add(half,
                         weights.decode(slot, warps_output + 32 * half, warps_input + 32 * turn),
                         held[turn]);
            });
        }

        // The ring's last work-items moved back, so some sums are of outputs that others have too.
        const int column = worker.local_index() % kOutputs, within = column % Tiles::kEach;
        const int wanted = place.first_output + column - within;
        const int output = std::min(wanted, outputs - Tiles::kEach) + within;
        const float bias = product.bias ? product.bias[output] : -0.0f;
        unroll<kBatch / kJoined>([&](int part) {
            worker.barrier();
            unroll<kJoined / kBand>([&](int band) {
                sums.store(part * kJoined / kBand + band, lane,
                           memory.sums[depth][band * kBand] + warps_output, kStride);
            });
            worker.barrier();
            const int count = output >= wanted ? std::min(rows - part * kJoined, kJoined) : 0;
#pragma unroll 2
            for (int row = worker.local_index() / kOutputs; row < count; row += kItems / kOutputs) {
                float sum = 0;
                unroll<Tiles::kDeep>([&](int each) { sum += memory.sums[each][row][column]; });
                const int64_t at =
                    int64_t{place.first_row + part * kJoined + row} * outputs + output;
                if (place.share_sums)
                    place.share_sums[at] = sum;
                else
                    static_cast<T*>(product.out.data)[at] = narrow<T>(sum + bias);
            }
        });
    };
    launch<Memory, Tiles::kResidentGroups>(queue, grid.groups(), body);
    grid.add_shares(queue, product);
}

// Takes the fewest rows of sums that hold the batch, from kBatch on.
template <bool kTranspose, int kBatch = kTranspose ? 8 : 16, class T>
void multiply(const Queue& queue, const T* x, const Product& product) {
    if constexpr (kBatch < 64) {
        if (product.sizes.batch > kBatch)
            return multiply<kTranspose, 2 * kBatch>(queue, x, product);
    }
    multiply_in<Tiling<kBatch, kTranspose>>(queue, x, product);
}

// Returns false if this is not such a GPU, or not such a product.
template <class T>
bool try_multiply(const Queue& queue, const T* x, const Product& product, bool transpose) {
    if constexpr (std::is_same_v<Shape, NvidiaShape> && sizeof(T) == 2) {
        if (has_tensor_cores(queue) && product.suits_matrix_units(x, transpose)) {
            transpose ? multiply<true>(queue, x, product) : multiply<false>(queue, x, product);
            return true;
        }
    }
    return false;
}

}  // namespace nybble::nvidia::four_bit
