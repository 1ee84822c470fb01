// How a 4-bit product on matrix units is dealt out to work-groups.
//
// Each takes a tile of the results. If the tiles are too few to fill the device, the inputs are
// split into shares too. A second kernel then adds the shares' float32 sums, in a fixed order.
#pragma once

#include "sycl/four_bit_product.h"

namespace nybble {

class Grid {
public:
    // A work-group's rows of the batch, outputs and inputs.
    struct Place {
        int first_row, rows, first_output, first_input, end_of_inputs;
        float* share_sums;  // laid out as the results; null if the inputs are not split
    };

    // A work-group takes `round` inputs at a time. The device runs `at_once` work-groups.
    Grid(const ProductSizes& sizes, int tile_rows, int tile_outputs, int round, int64_t at_once)
        : batch_(int(sizes.batch)), inputs_(int(sizes.inputs)), outputs_(int(sizes.outputs)),
          tile_rows_(tile_rows), tile_outputs_(tile_outputs),
          down_(int(ceil_div(batch_, tile_rows))),
          tiles_(down_ * int(ceil_div(outputs_, tile_outputs))) {
        const int64_t wanted = std::max<int64_t>(at_once / std::max(tiles_, 1), 1);
        share_ = round * std::max(int(ceil_div(inputs_, wanted * round)), kFewestRounds);
        shares_ = int(ceil_div(inputs_, share_));
        if (shares_ > 1) std::tie(sums_) = temporaries<float>({shares_ * cells()});
    }

    int64_t groups() const { return int64_t{tiles_} * shares_; }

    // Neighbouring work-groups read the same weights.
    Place place_of(int64_t group) const {
        const int tile = int(group) % tiles_, share = int(group) / tiles_;
        const int first_row = tile % down_ * tile_rows_, first_input = share * share_;
        return {first_row,
                std::min(batch_ - first_row, tile_rows_),
                tile / down_ * tile_outputs_,
                first_input,
                first_input + std::min(share_, inputs_ - first_input),
                sums_ ? sums_ + share * cells() : nullptr};
    }

    template <class Weights>
    void add_shares(const Queue& queue, const ProductOf<Weights>& product) const {
        if (!sums_) return;
        const int across = int(ceil_div(outputs_, kGroupSize));
        launch(queue, int64_t{batch_} * across, [=, *this](Worker worker) {
            const int row = int(worker.group_index()) / across;
            const int output =
                int(worker.group_index()) % across * kGroupSize + worker.local_index();
            if (output >= outputs_) return;
            const float* own = sums_ + int64_t{row} * outputs_ + output;
            float sum = 0;
#pragma unroll 8
            for (int share = 0; share < shares_; ++share) sum += own[share * cells()];
            product.store(row, output, sum);
        });
    }

private:
    static constexpr int kFewestRounds = 2;  // for a share to be worth its start

    int64_t cells() const { return int64_t{batch_} * outputs_; }

    int batch_, inputs_, outputs_, tile_rows_, tile_outputs_, down_, tiles_, share_, shares_;
    float* sums_ = nullptr;
};

}  // namespace nybble
