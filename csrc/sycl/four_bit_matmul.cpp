// out = x * W + bias, with W decoded from its stored bytes as it is used. Sums are float32.
#include "math/codebook.h"
#include "sycl/blocks.h"
#include "sycl/narrow.h"
#include "sycl/nibbles.h"

namespace nybble {
namespace {

struct PackedProduct {
    ProductSizes sizes;
    const uint8_t* packed;
    Scales scales;
    Pack<float, 16> values;
    Floats bias;
    WritableFloats out;

    void store(int64_t x_row, int64_t output, float sum) const {
        out.set(x_row * sizes.outputs + output, bias ? sum + bias[output] : sum);
    }
};

// The weights that a lane takes from a row at a time. They share a scale.
constexpr int kLaneWeights = 2 * Shape::kNarrowBytes;

// The run at `at`, where those of the sub-group lie side by side if its lanes are words.
template <class T> Run load_inputs(const Worker& worker, const T* x, int at) {
    if constexpr (Shape::kLanesAreWords && kRun * sizeof(T) > sizeof(uint32_t)) {
        static_assert(kRun == 2 && kLaneWeights == kRun);
        const T first = x[worker.lane()], second = x[kLanes + worker.lane()];
        Run run;
        unroll<kRun>([&](int i) {
            const int lane = (at + i) % kLanes;
            const T of_first = sycl::select_from_group(worker.sub_group(), first, lane);
            const T of_second = sycl::select_from_group(worker.sub_group(), second, lane);
            run[i] = at < kLanes ? of_first : of_second;
        });
        return run;
    } else {
        return widen(Whole::load<kRun>(x, at));
    }
}

template <int kBatch, class T>
void narrow_4bit(sycl::queue& queue, const T* x, const PackedProduct& product) {
    using Word = WordOf<kRun / 2>;
    constexpr int kWords = kLaneWeights / kRun, kDepth = kLaneWeights * kLanes;
    const auto make_step = [=](const Worker& worker) {
        return [&, lane = worker.lane(), table = LaneTable(worker, product.values)](
                   NarrowTile<float, kBatch>& tile, int start) {
            // Lanes past the row's end still serve the table, so they repeat the first lane's work.
            const bool active =
                kDepth <= kMinBlocksize || start + lane * kLaneWeights < int(product.sizes.inputs);
            const int slot = active ? lane : 0;
            Pack<Word, kWords> words[kNarrowRows];
            unroll<kNarrowRows>([&](int r) {
                const uint8_t* bytes = product.packed + (tile.weight_rows[r] >> 1) + (start >> 1);
                words[r] = Whole::load<kWords>(reinterpret_cast<const Word*>(bytes), slot * kWords);
            });
            const auto scale = scales_at<kNarrowRows>(product.scales, [&](int r) {
                return within_block<kLaneWeights>(tile.weight_rows[r] + start, slot);
            });

            float unscaled[kNarrowRows][kBatch];
            unroll<kWords>([&](int word) {
                Run inputs[kBatch];
                unroll<kBatch>([&](int b) {
                    inputs[b] = load_inputs(worker, x + tile.x_rows[b] + start,
                                            slot * kLaneWeights + word * kRun);
                });
                unroll<kNarrowRows>([&](int r) {
                    const Run weights = decode_nibbles<kRun / 2>(table, words[r][word]);
                    unroll<kRun * kBatch>([&](int i) {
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

// For any shape, stored either way round. A work-group of 16 x 16 computes 64 x 64 results from
// panels in local memory.
void tiled_4bit(sycl::queue& queue, Floats x, const PackedProduct& product, bool transpose) {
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
            if (item == i) panels.table[i] = product.values[i];
        });

        const auto weight_at = [&](int64_t input, int64_t output) {
            if (input >= inputs || output >= outputs) return 0.0f;
            const int64_t at = transpose ? output * inputs + input : input * outputs + output;
            return panels.table[nibble_at(product.packed, at)] *
                   product.scales.of_block(at >> product.scales.block_shift);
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
void matmul_4bit(sycl::queue& queue, const T* x, const PackedProduct& product, bool transpose) {
    const ProductSizes& sizes = product.sizes;
    if (transpose && sizes.is_narrow() && sizes.inputs % kMinBlocksize == 0 &&
        is_aligned<kRun>(x) && is_aligned<Shape::kNarrowBytes>(product.packed))
        with_batch_tile(sizes.batch, [&](auto rows) { narrow_4bit<rows>(queue, x, product); });
    else
        tiled_4bit(queue, {x, product.out.dtype}, product, transpose);
}

}  // namespace
}  // namespace nybble

int nybble_matmul_4bit(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                       int64_t inputs, int64_t outputs, const uint8_t* packed, NYBBLE_SCALES,
                       const NybbleTable4* table, int64_t transpose, const void* bias,
                       NybbleDtype bias_dtype, void* out) {
    const nybble::PackedProduct product{{batch, inputs, outputs},    packed,
                                        NYBBLE_SCALES_OF_PARAMETERS, nybble::values_of(*table),
                                        {bias, bias_dtype},          {out, dtype}};
    return nybble::on_queue(context, dtype, [&](sycl::queue& queue, auto type) {
        nybble::matmul_4bit(queue, static_cast<const decltype(type)*>(x), product, transpose);
    });
}
