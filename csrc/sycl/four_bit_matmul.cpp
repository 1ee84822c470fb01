// out = x * W + bias, with W decoded from its stored bytes as it is used. Sums are float32.
#include "sycl/nvidia/four_bit_matmul.h"
#include "math/codebook.h"
#include "sycl/four_bit_narrow.h"
#include "sycl/four_bit_units.h"

namespace nybble {
namespace {

// For any shape, stored either way round. A work-group of 16 x 16 computes 64 x 64 results from
// panels in local memory.
void tiled_4bit(const Queue& queue, Floats x, const PackedProduct& product, bool transpose) {
    constexpr int kSide = 16, kItems = kSide * kSide, kEach = 4, kTile = kSide * kEach, kDepth = 32;
    struct Panels {
        // The padding spreads a column over the banks.
        float x[kTile][kDepth + 1], weights[kDepth][kTile + 1], table[16];
    };
    const int64_t batch = product.sizes.batch, inputs = product.sizes.inputs;
    const int64_t outputs = product.sizes.outputs, batch_tiles = ceil_div(batch, kTile);

    const int64_t groups = batch_tiles * ceil_div(outputs, kTile);
    launch<kItems, kLanes, 1024>(queue, groups, [=](WorkerOf<kItems, kLanes> worker) {
        Panels& panels = worker.local<Panels>();
        const int item = worker.local_index(), down = item / kSide, across = item % kSide;
        const int64_t first_x = worker.group_index() % batch_tiles * kTile;
        const int64_t first_output = worker.group_index() / batch_tiles * kTile;
        unroll<16>([&](int i) {
            if (item == i) panels.table[i] = product.weights.table[i];
        });

        const auto weight_at = [&](int64_t input, int64_t output) {
            if (input >= inputs || output >= outputs) return 0.0f;
            const int64_t at = transpose ? output * inputs + input : input * outputs + output;
            return panels.table[nibble_at(product.weights.packed, at)] *
                   product.weights.scales.of_block(at >> product.weights.scales.block_shift);
        };
        float sums[kEach][kEach] = {};
        for (int64_t start = 0; start < inputs; start += kDepth) {
            worker.barrier();
#pragma nounroll
            for (int i = item; i < kTile * kDepth; i += kItems) {
                const int row = i / kDepth, depth = i % kDepth;
                const bool inside = first_x + row < batch && start + depth < inputs;
                panels.x[row][depth] = inside ? x[(first_x + row) * inputs + start + depth] : 0.0f;
                // Neighbouring work-items decode neighbouring nibbles.
                const int k = transpose ? depth : i / kTile, n = transpose ? row : i % kTile;
                panels.weights[k][n] = weight_at(start + k, first_output + n);
            }
            worker.barrier();
#pragma unroll 4
            for (int depth = 0; depth < kDepth; ++depth) {
                unroll<kEach * kEach>([&](int i) {
                    const int m = i / kEach, n = i % kEach;
                    sums[m][n] = sycl::fma(panels.x[down + m * kSide][depth],
                                           panels.weights[depth][across + n * kSide], sums[m][n]);
                });
            }
        }
        unroll<kEach * kEach>([&](int i) {
            const int m = i / kEach, n = i % kEach;
            const int64_t x_row = first_x + down + m * kSide;
            const int64_t output = first_output + across + n * kSide;
            if (x_row < batch && output < outputs) product.store(x_row, output, sums[m][n]);
        });
    });
}

template <class T>
void matmul_4bit(const Queue& queue, const T* x, const PackedProduct& product, bool transpose) {
    const ProductSizes& sizes = product.sizes;
    if (nvidia::four_bit::try_multiply(queue, x, product, transpose)) return;
    // One row is not worth the way through local memory.
    const bool is_one_row = transpose && sizes.batch == 1;
    if (!is_one_row && on_units::try_multiply(queue, x, product, transpose)) return;
    if (!transpose || !sizes.is_narrow() || sizes.inputs % kMinBlocksize != 0 ||
        !is_aligned<kRun>(x) || !is_aligned<Shape::kNarrowBytes>(product.weights.packed))
        return tiled_4bit(queue, {x, product.out.dtype}, product, transpose);
    with_batch_tile(sizes.batch, [&](auto rows) {
        if constexpr (Shape::kLanesAreWords) {
            const float* ordered = in_order_of_lanes(queue, Floats{x, product.out.dtype}, sizes);
            narrow_4bit_by_words<rows>(queue, ordered, product);
        } else {
            narrow_4bit<rows>(queue, x, product);
        }
    });
}

}  // namespace
}  // namespace nybble

int nybble_matmul_4bit(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                       int64_t inputs, int64_t outputs, const uint8_t* packed, NYBBLE_SCALES,
                       const NybbleTable4* table, int64_t transpose, const void* bias,
                       NybbleDtype bias_dtype, void* out) {
    const nybble::PackedProduct product{
        {batch, inputs, outputs},
        {packed, NYBBLE_SCALES_OF_PARAMETERS, nybble::values_of(*table)},
        {bias, bias_dtype},
        {out, dtype}};
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        nybble::matmul_4bit(queue, static_cast<const decltype(type)*>(x), product, transpose);
    });
}
