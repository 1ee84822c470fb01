// The 4-bit product for small batches, in float32. Rows must be a multiple of 32 long.
#pragma once

#include "sycl/blocks.h"
#include "sycl/four_bit_product.h"
#include "sycl/nibbles.h"

namespace nybble {

using PackedProduct = ProductOf<BlockedNibbles>;

// The weights that a lane takes from a row at a time. They share a scale.
constexpr int kLaneWeights = 2 * Shape::kNarrowBytes, kWordWeights = 8;

template <int kBatch, class T>
void narrow_4bit(const Queue& queue, const T* x, const PackedProduct& product) {
    constexpr int kWords = kLaneWeights / kWordWeights, kDepth = kLaneWeights * kLanes;
    const auto make_step = [=](const Worker& worker) {
        return [&, lane = worker.lane(), table = LaneTable(worker, product.weights.table)](
                   NarrowTile<float, kBatch>& tile, int start) {
            // Lanes past the row's end still serve the table, so they repeat the first lane's work.
            const bool active = start + lane * kLaneWeights < int(product.sizes.inputs);
            const int first = start + (active ? lane * kLaneWeights : 0);
            Pack<uint32_t, kWords> words[kNarrowRows];
            unroll<kNarrowRows>([&](int r) {
                const uint8_t* bytes = product.weights.packed + (tile.weight_rows[r] >> 1);
                words[r] = Whole::load<kWords>(reinterpret_cast<const uint32_t*>(bytes),
                                               first / unsigned{kWordWeights});
            });
            const auto scale = scales_at<kNarrowRows>(
                product.weights.scales, [&](int r) { return tile.weight_rows[r] + first; });

            float unscaled[kNarrowRows][kBatch];
            unroll<kWords>([&](int word) {
                Pack<float, kWordWeights> inputs[kBatch];
                unroll<kBatch>([&](int b) {
                    inputs[b] =
                        load_floats<kWordWeights>(x + tile.x_rows[b], first + word * kWordWeights);
                });
                unroll<kNarrowRows>([&](int r) {
                    const auto weights = decode_nibbles<4>(table, words[r][word]);
                    unroll<kWordWeights * kBatch>([&](int i) {
                        const float weight = weights[i / kBatch];
                        const float input = inputs[i % kBatch][i / kBatch];
                        float& sum = unscaled[r][i % kBatch];
                        sum = word == 0 && i < kBatch ? weight * input
                                                      : sycl::fma(weight, input, sum);
                    });
                });
            });
            unroll<kNarrowRows * kBatch>([&](int i) {
                const int r = i / kBatch, b = i % kBatch;
                tile.sums[r][b] = sycl::fma(unscaled[r][b], active ? scale[r] : 0, tile.sums[r][b]);
            });
        };
    };
    launch_narrow<float, kBatch, kDepth>(
        queue, product.sizes, make_step,
        [=](int x_row, int output, float sum) { product.store(x_row, output, sum); });
}

// Where lanes load quickly only side by side, each takes one word of a row. x is first put in the
// order in which the lanes need it, and the scales of a step are loaded as a table.
constexpr int kSweepWeights = kWordWeights * kLanes, kSweeps = 16 * kMinBlocksize / kSweepWeights;

template <class X>
const float* in_order_of_lanes(const Queue& queue, X x, const ProductSizes& sizes) {
    const int64_t inputs = sizes.inputs, width = ceil_div(inputs, kSweepWeights) * kSweepWeights;
    float* ordered = std::get<0>(temporaries<float>({sizes.batch * width}));
    for_each_cell(queue, sizes.batch, width, [=](int64_t row, int64_t column) {
        const int64_t input = (column & -kSweepWeights) + (column & (kLanes - 1)) * kWordWeights +
                              (column & (kSweepWeights - 1)) / kLanes;
        ordered[row * width + column] = input < inputs ? x[row * inputs + input] : 0.0f;
    });
    return ordered;
}

inline void prefetch(const void* data, int64_t offset, int bytes) {
    sycl::global_ptr<const uint8_t>(static_cast<const uint8_t*>(data) + offset).prefetch(bytes);
}

// Lane i gets the scale of block first + i, or from `count` on zero. Addresses that plainly follow
// the lanes spare a CPU its gathers.
inline float scales_in_lanes(const Scales& scales, int64_t first, int count, int lane) {
    if (!scales.nested()) {
        const float* own = static_cast<const float*>(scales.absmax) + first;
        return lane < count ? own[lane] : 0.0f;
    }
    // A group has at least 32 blocks, so these lie in two at most.
    const int shift = scales.group_shift;
    const float low = scales.nested_absmax[first >> shift];
    const float high = scales.nested_absmax[(first + count - 1) >> shift];
    const int in_low = int((((first >> shift) + 1) << shift) - first);
    const uint8_t* own = static_cast<const uint8_t*>(scales.absmax) + first;
    const float unit = scales.nested_code[lane < count ? own[lane] : 0];
    return lane < count ? unit * (lane < in_low ? low : high) + *scales.nested_offset : 0.0f;
}

template <int kBatch>
void narrow_4bit_by_words(const Queue& queue, const float* ordered, const PackedProduct& product) {
    const auto make_step = [=](const Worker& worker) {
        return [&, lane = worker.lane(), table = LaneTable(worker, product.weights.table)](
                   NarrowTile<float, kBatch>& tile, int start) {
            const Scales& scales = product.weights.scales;
            const int inputs = int(product.sizes.inputs), shift = scales.block_shift;
            const int count = std::min(inputs - start, kSweeps * kSweepWeights);
            // The rows are too short for a CPU to fetch ahead by itself, but the tiles follow each
            // other. Each step asks for its share of the next.
            const int64_t ahead = tile.weight_rows[0] + int64_t{inputs + start} * kNarrowRows;
            if (lane == 0 && ahead + count * kNarrowRows <= product.sizes.outputs * inputs) {
                const int scale_size = scales.nested() ? 1 : sizeof(float);
                prefetch(product.weights.packed, ahead >> 1, count * kNarrowRows / 2);
                prefetch(scales.absmax, (ahead >> shift) * scale_size,
                         (count * kNarrowRows >> shift) * scale_size);
            }
            float lanes_scales[kNarrowRows];
            int skipped[kNarrowRows];  // of the first block
            unroll<kNarrowRows>([&](int r) {
                const int64_t first = tile.weight_rows[r] + start;
                skipped[r] = int(first & ((1 << shift) - 1));
                const int blocks = ((skipped[r] + count - 1) >> shift) + 1;
                lanes_scales[r] = scales_in_lanes(scales, first >> shift, blocks, lane);
            });
            const auto sweep = [&](auto access, int done) {
                const int mine = done + lane * kWordWeights;
                unroll<kNarrowRows>([&](int r) {
                    const auto* row = reinterpret_cast<const uint32_t*>(product.weights.packed) +
                                      ((tile.weight_rows[r] + start + done) >> 3);
                    const auto weights =
                        decode_nibbles<4>(table, access.holds(mine, count) ? row[lane] : 0);
                    const float scale = sycl::select_from_group(worker.sub_group(), lanes_scales[r],
                                                                (skipped[r] + mine) >> shift & 15);
                    unroll<kBatch>([&](int b) {
                        const float* x = ordered + tile.x_rows[b] + start + done + lane;
                        float sum = weights[0] * x[0];
                        unroll<kWordWeights - 1>([&](int i) {
                            sum = sycl::fma(weights[i + 1], x[(i + 1) * kLanes], sum);
                        });
                        tile.sums[r][b] = sycl::fma(sum, scale, tile.sums[r][b]);
                    });
                });
            };
            if (kBatch == 1 && count == kSweeps * kSweepWeights)
                return unroll<kSweeps>([&](int i) { sweep(Whole{}, i * kSweepWeights); });
#pragma nounroll
            for (int done = 0; done < count; done += kSweepWeights) sweep(Partial{}, done);
        };
    };
    launch_narrow<float, kBatch, kSweeps * kSweepWeights>(
        queue, product.sizes, make_step,
        [=](int x_row, int output, float sum) { product.store(x_row, output, sum); },
        ceil_div(product.sizes.inputs, kSweepWeights) * kSweepWeights);
}

}  // namespace nybble
