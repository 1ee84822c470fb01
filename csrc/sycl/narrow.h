// The frame of a product whose batch is so small that reading the weight is all that counts.
//
// A sub-group multiplies a few rows of the weight by a few rows of the batch, with its lanes side
// by side along the inputs. If that makes too few sub-groups, those of a work-group split the
// inputs among them. Sums are taken in a fixed order.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {

constexpr int kNarrowRows = Shape::kNarrowRows;

struct ProductSizes {
    int64_t batch, inputs, outputs;

    // The frame counts in 32 bits, but for addresses.
    bool is_narrow() const {
        return batch <= Shape::kNarrowBatch && std::max({batch, inputs, outputs}) < 1 << 30;
    }
};

template <class Sum, int kBatch> struct NarrowTile {
    // Its rows of the weight, and where they and those of x begin. Those past the last repeat it.
    int rows[kNarrowRows];
    int64_t weight_rows[kNarrowRows], x_rows[kBatch];
    Sum sums[kNarrowRows][kBatch];
};

// make_step(worker) returns step(tile, start), which adds the products of kDepth inputs from
// `start` on to the lane's sums. finish(row of the batch, output, sum) stores a result. The rows
// of x are as far apart as the weight's, unless `x_stride` is given.
template <class Sum, int kBatch, int kDepth, class MakeStep, class Finish>
void launch_narrow(const Queue& queue, const ProductSizes& sizes, const MakeStep& make_step,
                   const Finish& finish, int64_t x_stride = 0) {
    constexpr int kSums = kNarrowRows * kBatch;
    static_assert(kSums <= kLanes);
    const int batch = int(sizes.batch), inputs = int(sizes.inputs), outputs = int(sizes.outputs);
    const int64_t row_tiles = ceil_div(outputs, kNarrowRows), batch_tiles = ceil_div(batch, kBatch);
    const int x_width = x_stride ? int(x_stride) : inputs;
    int split_shift = 0;
    while (2 << split_shift <= Shape::kSubGroups && kDepth << split_shift < inputs &&
           row_tiles * batch_tiles << split_shift < Shape::kBusySubGroups)
        ++split_shift;
    const int tiles_in_group = Shape::kSubGroups >> split_shift;

    const int64_t groups = ceil_div(row_tiles, tiles_in_group) * batch_tiles;
    launch<kGroupSize, kLanes, kBatch == 1 ? 512 : 384>(queue, groups, [=](Worker worker) {
        const int splits = Shape::kSubGroups == 1 ? 1 : 1 << split_shift;
        const int split = worker.local_sub_group() & (splits - 1);
        // Neighbouring work-groups read the same rows of the weight.
        const int64_t row_group = worker.group_index() / (kBatch == 1 ? 1 : batch_tiles);
        const int first_x = int(worker.group_index() - row_group * batch_tiles) * kBatch;
        const int first_row =
            (int(row_group) * tiles_in_group + (worker.local_sub_group() >> split_shift)) *
            kNarrowRows;

        NarrowTile<Sum, kBatch> tile{};
        unroll<kNarrowRows>([&](int r) {
            tile.rows[r] = std::min(first_row + r, outputs - 1);
            tile.weight_rows[r] = int64_t{tile.rows[r]} * inputs;
        });
        unroll<kBatch>(
            [&](int b) { tile.x_rows[b] = int64_t{std::min(first_x + b, batch - 1)} * x_width; });
        const auto step = make_step(worker);
#pragma nounroll
        for (int start = split * kDepth; start < inputs; start += splits * kDepth)
            step(tile, start);

        // Each of the first lanes takes one of the results.
        const int lane = worker.lane();
        Sum total = 0;
        unroll<kSums>([&](int i) {
            const Sum sum = worker.sum_of_lanes(tile.sums[i % kNarrowRows][i / kNarrowRows]);
            total = lane == i ? sum : total;
        });
        if constexpr (Shape::kSubGroups > 1) {
            auto& totals = worker.local<Pack<Sum, kGroupSize>>();
            totals[worker.local_index()] = total;
            worker.barrier();
#pragma unroll
            for (int other = 1; other < Shape::kSubGroups; ++other)
                if (split == 0 && other < splits)
                    total += totals[worker.local_index() + other * kLanes];
        }
        const int row = first_row + lane % kNarrowRows, x_row = first_x + lane / kNarrowRows;
        if (split == 0 && lane < kSums && row < outputs && x_row < batch) finish(x_row, row, total);
    });
}

// Calls body(std::integral_constant) with the rows of the batch that a tile should have. The tile
// of one row serves a batch of one only.
template <class Body> void with_batch_tile(int64_t batch, const Body& body) {
    if (batch == 1)
        body(std::integral_constant<int, 1>{});
    else
        body(std::integral_constant<int, Shape::kNarrowTile>{});
}

}  // namespace nybble
