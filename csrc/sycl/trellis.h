// Trellis codes, as in `formats/trellis.py`. The codes must be aligned to 8 bytes.
//
// Decoding rotates the weights back. A product rotates its inputs instead, in a kernel of its own.
#pragma once

#include "sycl/four_bit_product.h"

namespace nybble::trellis {

constexpr int kBlock = 64, kMostBits = 6;
constexpr uint64_t kSigns = 0x9E3779B97F4A7C15;

// The ranks of 32 neighbouring columns, with a word for each of their bits.
struct Ranks {
    Pack<uint32_t, kMostBits + 1> planes;
    int levels;

    float level(int column) const {
        int rank = 0;
        unroll<kMostBits + 1>([&](int bit) { rank |= (planes[bit] >> column & 1) << bit; });
        const int odd = 2 * rank + 1 - levels;
        return float(odd * (std::abs(odd) + levels));
    }
};

struct Codes {
    const uint32_t* words;
    const uint8_t* scales;
    const float* divisors;
    int bits, blocks;  // of a row

    // `half` counts runs of 32 columns.
    Ranks ranks(int64_t row, int half) const {
        const uint32_t* own = words + row * bits * 2 * blocks + half;
        const uint32_t path = own[0], before = half % 2 ? own[-1] : 0;
        Ranks found{{{path << 1 | before >> 31, path ^ (path << 2 | before >> 30)}}, 2 << bits};
        unroll<kMostBits - 1>([&](int i) {
            if (i + 1 < bits) found.planes[i + 2] = own[(i + 1) * 2 * blocks];
        });
        return found;
    }

    float scale(int64_t row, int block) const {
        return widen_e4m3(scales[row * blocks + block]) / divisors[row];
    }
};

// 16 lanes have four neighbouring values each. All lanes of the sub-group must call this together.
using Four = Pack<float, 4>;

inline Four hadamard(const Worker& worker, Four x) {
    x = {{x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]}};
    x = {{x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]}};
    unroll<4 * 4>([&](int i) {
        const int distance = 1 << i / 4;
        float& own = x[i % 4];
        const float other = sycl::permute_group_by_xor(worker.sub_group(), own, distance);
        own = worker.lane() & distance ? other - own : other + own;
    });
    return x;
}

inline float with_sign(float value, int column) {
    return kSigns >> column % kBlock & 1 ? -value : value;
}

// Calls body(worker, row, column, exists) for each four columns of each block. Lanes past the end
// get a place that exists, since they take part in `hadamard`.
template <class Body>
void for_each_four(const Queue& queue, int64_t rows, int blocks, const Body& body) {
    constexpr int kFours = kBlock / 4, kEach = Shape::kStretch / 4;
    const int64_t pieces = ceil_div(blocks * kFours, kEach);
    launch_sub_groups<1024>(queue, rows * pieces, [=](Worker worker) {
        const int64_t row = worker.global_sub_group() / pieces;
        const int first = int(worker.global_sub_group() - row * pieces) * kEach;
        const int end = row < rows ? std::min(first + kEach, blocks * kFours) : 0;
#pragma nounroll
        for (int start = first; start < end; start += kLanes) {
            const int own = start + worker.lane();
            body(worker, row, 4 * std::min(own, end - 1), own < end);
        }
    });
}

inline void dequantize(const Queue& queue, const Codes& codes, int64_t rows, int columns,
                       WritableFloats out) {
    for_each_four(queue, rows, codes.blocks,
                  [=](const Worker& worker, int64_t row, int column, bool exists) {
                      const Ranks ranks = codes.ranks(row, column / 32);
                      const float scale = codes.scale(row, column / kBlock);
                      Four values;
                      unroll<4>([&](int i) { values[i] = ranks.level(column % 32 + i); });
                      values = hadamard(worker, values);
                      unroll<4>([&](int i) {
                          // Adding zero turns -0 into 0.
                          if (exists && column + i < columns)
                              out.set(row * columns + column + i,
                                      (with_sign(values[i], column + i) + 0.0f) * scale);
                      });
                  });
}

template <int kBatch> void multiply(const Queue& queue, Floats x, const ProductOf<Codes>& product) {
    const int inputs = int(product.sizes.inputs), width = product.weights.blocks * kBlock;
    float* rotated = std::get<0>(temporaries<float>({product.sizes.batch * width}));
    for_each_four(queue, product.sizes.batch, product.weights.blocks,
                  [=](const Worker& worker, int64_t row, int column, bool exists) {
                      Four values;
                      unroll<4>([&](int i) {
                          values[i] = column + i < inputs
                                          ? with_sign(x[row * inputs + column + i], column + i)
                                          : 0;
                      });
                      values = hadamard(worker, values);
                      if (exists) Whole::store(rotated, row * width + column, values);
                  });

    const auto make_step = [=](const Worker& worker) {
        return [&, lane = worker.lane()](NarrowTile<float, kBatch>& tile, int start) {
            const int first = start + 32 * lane;
            if (first >= width) return;
            unroll<kNarrowRows>([&](int r) {
                const Ranks ranks = product.weights.ranks(tile.rows[r], first / 32);
                const float scale = product.weights.scale(tile.rows[r], first / kBlock);
#pragma nounroll
                for (int column = 0; column < 32; column += 4) {
                    Four weights;
                    unroll<4>([&](int i) { weights[i] = ranks.level(column + i) * scale; });
                    unroll<kBatch>([&](int b) {
                        const Four values =
                            Whole::load<4>(rotated + tile.x_rows[b], first + column);
                        unroll<4>([&](int i) {
                            tile.sums[r][b] = sycl::fma(weights[i], values[i], tile.sums[r][b]);
                        });
                    });
                }
            });
        };
    };
    launch_narrow<float, kBatch, 32 * kLanes>(
        queue, product.sizes, make_step,
        [=](int x_row, int output, float sum) { product.store(x_row, output, sum); }, width);
}

}  // namespace nybble::trellis
