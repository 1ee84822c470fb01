// Products with an int8 weight [outputs, inputs]: the exact integer one, and LLM.int8.
//
// Both operands run along the inputs, so a register tile of dot products needs no packing of the
// weight. The outlier columns go through the same tile in floating point. Integer sums are
// unsigned, so that they may wrap on their way to a result that fits.
#include "cpu/int8.h"
#include "cpu/products.h"

#include <numeric>

namespace nybble {
namespace {

constexpr int kTileRows = kRegisters >= 32 ? 4 : 3, kTileBatch = kRegisters >= 32 ? 6 : 3;
// A panel of the weight stays in the L2 cache while tiles of the input pass through L1.
constexpr int kPanelRows = 48;
// With more than this share of outlier columns, gathering them costs more than it saves.
constexpr int kGatherShare = 8;

struct FloatDot {
    using Activation = float;
    using Sum = Float;
    static constexpr int kStep = kLanes;

    static Float weights(const int8_t* from) {
        return __builtin_convertvector(load_int8(from), Float);
    }
    static Sum accumulate(Float weights, const Activation* x, Sum sum) {
        return fma(weights, load(x), sum);
    }
};

// Rows of the input as `Dot` reads them, padded with zeros.
template <class Dot> struct Inputs {
    int64_t depth, stride;
    typename Dot::Activation* rows;

    Inputs(int64_t batch, int64_t depth)
        // The extra line keeps the rows of a tile out of each other's cache sets.
        : depth(depth), stride(ceil_div(depth, 64) * 64 + 64),
          rows(scratch<typename Dot::Activation, Dot>(batch * stride)) {}

    template <class At> void fill(int64_t m, const At& value_at) const {
        auto* const row = rows + m * stride;
        const int64_t count = depth;
        for (int64_t k = 0; k < count; ++k) row[k] = value_at(k);
        std::fill(row + count, row + stride, 0);
    }
};

template <class Dot> using Total = decltype(reduce_add(typename Dot::Sum{}));

template <class Dot, int kRows, int kBatch>
void dot_tile(const int8_t* weight, const typename Dot::Activation* x, int64_t depth,
              int64_t stride, int64_t x_stride, bool prefetches, Total<Dot>* totals) {
    typename Dot::Sum sums[kRows][kBatch] = {};
    const auto step = [&](const int8_t* w, int64_t w_stride,
                          int64_t k) __attribute__((always_inline)) {
        decltype(Dot::weights(w)) weights[kRows];
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) weights[r] = Dot::weights(w + r * w_stride);
#pragma GCC unroll 6
        for (int m = 0; m < kBatch; ++m)
#pragma GCC unroll 4
            for (int r = 0; r < kRows; ++r)
                sums[r][m] = Dot::accumulate(weights[r], x + m * x_stride + k, sums[r][m]);
    };
    const int64_t whole = depth - depth % Dot::kStep;
    if (whole < depth) {
        int8_t padded[kRows][Dot::kStep] = {};
        for (int r = 0; r < kRows; ++r)
            std::copy(weight + r * stride + whole, weight + r * stride + depth, padded[r]);
        step(padded[0], Dot::kStep, whole);
    }
    // The rows are too short for the hardware prefetcher, but the tiles follow one another.
    const int64_t ahead = std::max<int64_t>(kRows * stride, 4096);
    for (int64_t k = 0; k < whole; k += Dot::kStep) {
        for (int line = 0; line < kRows * Dot::kStep; line += 64)
            prefetch<kToL2>(weight, prefetches ? ahead + k * kRows + line : 0);
        step(weight + k, stride, k);
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kBatch; ++i)
        totals[i / kRows * kPanelRows + i % kRows] = reduce_add(sums[i % kRows][i / kRows]);
}

// totals[m][r] for `rows` rows of the weight, and up to kTileBatch rows of x from `first` on,
// over `depth` inputs from `start` on.
template <class Dot>
void dot_panel(const int8_t* weight, int64_t rows, const Inputs<Dot>& x, int64_t first,
               int64_t batch, int64_t start, int64_t depth, Total<Dot> (*totals)[kPanelRows]) {
    with_constant<kTileBatch>(batch, [&](auto count) {
        const auto* inputs = x.rows + first * x.stride + start;
        int64_t r = 0;
        for (; r + kTileRows <= rows; r += kTileRows)
            dot_tile<Dot, kTileRows, count()>(weight + r * x.depth + start, inputs, depth, x.depth,
                                              x.stride, first == 0, &totals[0][r]);
        for (; r < rows; ++r)
            dot_tile<Dot, 1, count()>(weight + r * x.depth + start, inputs, depth, x.depth,
                                      x.stride, false, &totals[0][r]);
    });
}

struct Product {
    const int8_t* weight;
    int64_t batch, inputs, outputs, segments;
    int threads;

    Product(const int8_t* weight, int64_t batch, int64_t inputs, int64_t outputs, int64_t threads)
        : weight(weight), batch(batch), inputs(inputs), outputs(outputs),
          segments(std::max<int64_t>(ceil_div(inputs, kInt8Segment), 1)),
          threads(useful_threads(threads, batch * inputs * outputs / 4)) {}
};

// A tile of exact sums: rows [first, first + batch) of x by rows [row, row + rows) of the weight.
template <class Sum> struct Sums {
    int thread;
    int64_t first, batch, row, rows;
    Sum totals[kTileBatch][kPanelRows];
};

// `excess` is what ByteDot adds to a sum, for each row of x and each of its segments.
template <class Sum>
void sum_tile(const Product& p, const Inputs<ByteDot>& x, const uint32_t* excess, Sums<Sum>& tile) {
    for (int64_t segment = 0; segment < p.segments; ++segment) {
        const int64_t start = segment * kInt8Segment;
        uint32_t part[kTileBatch][kPanelRows];
        dot_panel(p.weight + tile.row * p.inputs, tile.rows, x, tile.first, tile.batch, start,
                  std::min(kInt8Segment, p.inputs - start), part);
        for (int64_t m = 0; m < tile.batch; ++m) {
            const uint32_t added = excess[(tile.first + m) * p.segments + segment];
            for (int64_t r = 0; r < tile.rows; ++r)
                tile.totals[m][r] = (segment ? tile.totals[m][r] : 0) + int32_t(part[m][r] - added);
        }
    }
}

// Calls use(sums) for each tile. A panel's tiles come one after another, from `first` = 0 on.
template <class Sum, class Use>
void multiply_codes(const Product& p, const int8_t* codes, const Use& use) {
    const Inputs<ByteDot> x(p.batch, p.inputs);
    uint32_t* excess = scratch<uint32_t, struct Excess>(p.batch * p.segments);
    const auto prepare = [&](int, int64_t begin, int64_t end) {
        for (int64_t m = begin; m < end; ++m) {
            const int8_t* row = codes + m * p.inputs;
            x.fill(m, [row](int64_t k) { return row[k]; });
            for (int64_t segment = 0; segment < p.segments; ++segment) {
                const int8_t* stop = row + std::min((segment + 1) * kInt8Segment, p.inputs);
                const uint32_t sum = std::accumulate(row + segment * kInt8Segment, stop, 0u);
                excess[m * p.segments + segment] = sum * ByteDot::kWeightOffset;
            }
        }
    };
    parallel_for(useful_threads(p.threads, p.batch * p.inputs), p.batch, prepare);
    parallel_for(p.threads, ceil_div(p.outputs, kTileRows),
                 [&](int thread, int64_t begin, int64_t end) {
                     Sums<Sum> tile;
                     tile.thread = thread;
                     const int64_t stop = std::min(end * kTileRows, p.outputs);
                     for (tile.row = begin * kTileRows; tile.row < stop; tile.row += kPanelRows) {
                         tile.rows = std::min<int64_t>(kPanelRows, stop - tile.row);
                         for (tile.first = 0; tile.first < p.batch; tile.first += kTileBatch) {
                             tile.batch = std::min<int64_t>(kTileBatch, p.batch - tile.first);
                             sum_tile(p, x, excess, tile);
                             use(tile);
                         }
                     }
                 });
}

// The outlier columns of x, and their product with the same columns of the weight.
class Outliers {
public:
    // Moves the marked columns out of `codes`.
    template <class T>
    Outliers(const Product& p, const T* x, const uint8_t* marks, int8_t* codes)
        : product_(p), columns_(scratch<int64_t, Outliers>(p.inputs)), count_(list(marks)),
          is_gathered_(count_ * kGatherShare <= p.inputs),
          x_(count_ ? p.batch : 0, is_gathered_ ? ceil_div(count_, kLanes) * kLanes : p.inputs),
          gathered_(scratch<int8_t, struct Gathered>(
              is_gathered_ ? p.threads * kPanelRows * x_.depth : 0)) {
        for (int64_t m = 0; count_ && m < p.batch; ++m) {
            const T* row = x + m * p.inputs;
            if (is_gathered_)
                x_.fill(m,
                        [&](int64_t k) { return k < count_ ? to_float(row[columns_[k]]) : 0.0f; });
            else
                x_.fill(m, [&](int64_t k) { return marks[k] ? to_float(row[k]) : 0.0f; });
            for (int64_t k = 0; k < count_; ++k) codes[m * p.inputs + columns_[k]] = 0;
        }
    }

    template <class Sum> void multiply(const Sums<Sum>& tile, float (*totals)[kPanelRows]) const {
        if (!count_) return;
        const int8_t* weight = product_.weight + tile.row * product_.inputs;
        if (is_gathered_) {
            int8_t* gathered = gathered_ + tile.thread * kPanelRows * x_.depth;
            for (int64_t r = 0; tile.first == 0 && r < tile.rows; ++r)
                for (int64_t k = 0; k < count_; ++k)
                    gathered[r * x_.depth + k] = weight[r * product_.inputs + columns_[k]];
            weight = gathered;
        }
        dot_panel(weight, tile.rows, x_, tile.first, tile.batch, 0, x_.depth, totals);
    }

private:
    int64_t list(const uint8_t* marks) const {
        int64_t count = 0;
        for (int64_t k = 0; k < product_.inputs; ++k)
            if (marks[k]) columns_[count++] = k;
        return count;
    }

    const Product& product_;
    int64_t* columns_;
    int64_t count_;
    bool is_gathered_;
    Inputs<FloatDot> x_;
    int8_t* gathered_;
};

template <class Sum, class T>
void linear(const Product& p, const T* x, NybbleDtype dtype, const float* row_scales,
            float threshold, const float* bias, T* out) {
    int8_t* codes = scratch<int8_t, struct Codes>(p.batch * p.inputs);
    float* absmax = scratch<float, struct Absmax>(p.batch);
    uint8_t* marks = scratch<uint8_t, struct Marks>(p.inputs);
    quantize_rows(p.threads, x, dtype, p.batch, p.inputs, threshold, codes, absmax, marks);
    const Outliers outliers(p, x, marks, codes);
    multiply_codes<Sum>(p, codes, [&](const Sums<Sum>& tile) {
        float in_float[kTileBatch][kPanelRows] = {};
        outliers.multiply(tile, in_float);
        for (int64_t m = 0; m < tile.batch; ++m) {
            const float step = absmax[tile.first + m] / 127;
            T* results = out + (tile.first + m) * p.outputs + tile.row;
            for (int64_t r = 0; r < tile.rows; ++r) {
                const float sum = float(tile.totals[m][r]) * step + in_float[m][r];
                results[r] =
                    from_float<T>(sum * (row_scales[tile.row + r] / 127) + bias[tile.row + r]);
            }
        }
    });
}

}  // namespace
}  // namespace nybble

int nybble_int8_matmul(int64_t context, const int8_t* a, const int8_t* b, int64_t matrices,
                       int64_t batch, int64_t inputs, int64_t outputs, int32_t* out) {
    using namespace nybble;
    return guarded([&] {
        for (int64_t g = 0; g < matrices; ++g) {
            const Product product(b + g * outputs * inputs, batch, inputs, outputs, context);
            multiply_codes<int32_t>(product, a + g * batch * inputs, [&](const auto& tile) {
                for (int64_t m = 0; m < tile.batch; ++m)
                    std::copy_n(tile.totals[m], tile.rows,
                                out + (g * batch + tile.first + m) * outputs + tile.row);
            });
        }
    });
}

int nybble_int8_linear(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                       int64_t inputs, int64_t outputs, const int8_t* weight,
                       const float* row_scales, float threshold, const void* bias,
                       NybbleDtype bias_dtype, void* out) {
    using namespace nybble;
    return guarded_with_dtype(dtype, [&](auto type) {
        using T = decltype(type);
        const Product product(weight, batch, inputs, outputs, context);
        const auto run = product.segments > 1 ? linear<int64_t, T> : linear<int32_t, T>;
        run(product, static_cast<const T*>(x), dtype, row_scales, threshold,
            float_bias(bias, bias_dtype, outputs), static_cast<T*>(out));
    });
}
