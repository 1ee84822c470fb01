// out[m, j] = sum over c of x[m, c] * W[j, c] + bias[j], for a packed 4-bit W.
//
// A small batch is bound by memory: each weight is decoded in a register and used at once.
// A larger one is bound by arithmetic: cache-sized panels are decoded into a reused buffer, and a
// register-tiled kernel multiplies them, with the batch along the vector lanes.
// Sums are float32, and their order does not depend on the number of threads.
#include "cpu/blocks.h"
#include "cpu/four_bit.h"
#include "cpu/products.h"

namespace nybble {
namespace {

struct Product {
    PackedTensor weight;
    int64_t batch, inputs, outputs;
    bool transpose;
    const float* bias;  // zeros where there is none
    int threads;
};

// ---- Small batches ----

constexpr int kDotRows = 4, kDotBatch = 4, kRunBytes = kDotRun / 2;
// Preparing a row of x costs about as much as multiplying it by this many rows of W.
constexpr int kRowsForPreparing = 24;
// From this length on, the next tile would push x out of the L1 cache (measured on Zen 4).
constexpr int kLongRowRuns = 48;
using Activations = NibbleDot::Activations;

// Rows of W that are this far apart begin equally far into a run of the flattened tensor.
int64_t period_of(int64_t inputs) { return kDotRun >> __builtin_ctzll(inputs | kDotRun); }

// One set of such rows. They are read in whole runs, so x is shifted and padded with zeros to suit.
// A run has `kScales` scales: two if blocks are half as long, and otherwise one.
template <int kScales> class RowSet {
public:
    template <class T>
    RowSet(const Product& p, int64_t first, const T* x)
        : p_(p), first_(first), period_(period_of(p.inputs)), lead_(first * p.inputs % kDotRun),
          runs_(ceil_div(lead_ + p.inputs, kDotRun)), stride_(period_ * p.inputs / kDotRun),
          x_(scratch<Activations, Activations>(p.batch * runs_)) {
        float* padded = scratch<float, struct PaddedInput>(runs_ * kDotRun);
        std::fill_n(padded, lead_, 0.0f);
        std::fill(padded + lead_ + p.inputs, padded + runs_ * kDotRun, 0.0f);
        for (int64_t m = 0; m < p.batch; ++m) {
            to_floats(x + m * p.inputs, p.inputs, padded + lead_);
            for (int64_t run = 0; run < runs_; ++run)
                x_[m * runs_ + run] = NibbleDot::prepare(padded + run * kDotRun);
        }
    }

    template <class T> void multiply(T* out) const {
        // The slack keeps threads off each other's lines.
        const int64_t scales_per_thread = kDotRows * runs_ * kScales + 32;
        float* scale_buffers = scratch<float, struct ScaleBuffers>(p_.threads * scales_per_thread);
        int64_t count = ceil_div(p_.outputs - first_, period_);

        // The tensor may end within the last row's last run.
        const int64_t bytes_left =
            ceil_div(p_.outputs * p_.inputs, 2) - first_run(count - 1) * kRunBytes;
        if (bytes_left < runs_ * kRunBytes) {
            uint8_t* padded = scratch<uint8_t, struct LastRow>(runs_ * kRunBytes);
            std::copy_n(packed_at(--count), bytes_left, padded);
            multiply_rows<1>(NibbleDot(p_.weight.table), count, padded, scale_buffers, out);
        }

        const auto multiply_tiles = [&](int thread, int64_t begin, int64_t end) {
            const NibbleDot dot(p_.weight.table);
            float* buffer = scale_buffers + thread * scales_per_thread;
            const int64_t stop = std::min(end * kDotRows, count);
            int64_t row = begin * kDotRows;
            for (; row + kDotRows <= stop; row += kDotRows)
                multiply_rows<kDotRows>(dot, row, packed_at(row), buffer, out);
            for (; row < stop; ++row) multiply_rows<1>(dot, row, packed_at(row), buffer, out);
        };
        parallel_for(p_.threads, ceil_div(count, kDotRows), multiply_tiles);
    }

private:
    // Rows are counted within the set.
    int64_t first_run(int64_t row) const { return first_ * p_.inputs / kDotRun + row * stride_; }
    const uint8_t* packed_at(int64_t row) const {
        return p_.weight.packed + first_run(row) * kRunBytes;
    }

    // The scales of each of `count` runs. They may lie in `buffer`, or where they are stored.
    NYBBLE_INLINE const float* scales_of_runs(int64_t first, int64_t count, float* buffer) const {
        if constexpr (kScales > 1)
            return float_scales(p_.weight.scales, first * kScales, (first + count) * kScales,
                                buffer);
        const int shift = p_.weight.scales.block_shift - log2_of(kDotRun);
        const float* scales = float_scales(p_.weight.scales, first >> shift,
                                           ((first + count - 1) >> shift) + 1, buffer);
        if (shift == 0) return scales;
        for (int64_t i = count - 1; i >= 0; --i)
            buffer[i] = scales[((first + i) >> shift) - (first >> shift)];
        return buffer;
    }

    // [rows, runs, kScales]
    const float* scales_of_rows(int64_t row, int rows, float* buffer) const {
        if (period_ == 1) return scales_of_runs(first_run(row), rows * runs_, buffer);
        for (int r = 0; r < rows; ++r) {
            float* place = buffer + r * runs_;
            std::memmove(place, scales_of_runs(first_run(row + r), runs_, place),
                         runs_ * sizeof(float));
        }
        return buffer;
    }

    template <int kRows, class T>
    void multiply_rows(const NibbleDot& dot, int64_t row, const uint8_t* packed,
                       float* scale_buffer, T* out) const {
        const float* scales = scales_of_rows(row, kRows, scale_buffer);
        for (int64_t first = 0; first < p_.batch; first += kDotBatch) {
            with_constant<kDotBatch>(p_.batch - first, [&](auto batch) {
                float sums[kDotBatch][kDotRows];
                multiply_tile<kRows, batch()>(dot, packed, scales, x_ + first * runs_, sums);
                for (int m = 0; m < batch(); ++m) {
                    for (int r = 0; r < kRows; ++r) {
                        const int64_t output = first_ + (row + r) * period_;
                        out[(first + m) * p_.outputs + output] =
                            from_float<T>(sums[m][r] + p_.bias[output]);
                    }
                }
            });
        }
    }

    // sums[m][r] for kRows rows of the set, and kBatch rows of x.
    template <int kRows, int kBatch>
    NYBBLE_INLINE void multiply_tile(const NibbleDot& dot, const uint8_t* packed,
                                     const float* scales, const Activations* x,
                                     float (*sums)[kDotRows]) const {
        const int64_t runs = runs_, stride = stride_ * kRunBytes;
        const bool is_contiguous = period_ == 1;
        // The rows are too short for the hardware prefetcher, but the tiles follow one another.
        const int64_t ahead = std::max<int64_t>(kRows * stride, 4096);

        Float acc[kRows][kBatch] = {};
        for (int64_t run = 0; run < runs; ++run) {
            // A cache line holds two runs. Memory is fastest when it is read in order.
            for (int r = 0; r < kRows; r += 2) {
                const int64_t line =
                    ahead + (is_contiguous ? (run * kRows + r) * kRunBytes
                                           : (r + (run & 1)) * stride + run * kRunBytes);
                if (runs < kLongRowRuns)
                    prefetch(packed, line);
                else
                    prefetch<kToL2>(packed, line);
            }
            prefetch(scales, (2 * runs + run) * kRows * kScales * int{sizeof(float)});
#pragma GCC unroll 4
            for (int r = 0; r < kRows; ++r) {
                const auto weights = dot.decode<kScales>(packed + r * stride + run * kRunBytes,
                                                         scales + (r * runs + run) * kScales);
#pragma GCC unroll 4
                for (int m = 0; m < kBatch; ++m)
                    acc[r][m] = dot.accumulate(weights, x[m * runs + run], acc[r][m]);
            }
        }
        for (int r = 0; r < kRows; ++r)
            for (int m = 0; m < kBatch; ++m) sums[m][r] = reduce_add(acc[r][m]);
    }

    const Product& p_;
    // The set's first row in W; the values before each row in its first run; a row's runs; and the
    // runs from one row to the next.
    const int64_t first_, period_, lead_, runs_, stride_;
    Activations* const x_;
};

bool has_short_blocks(const Product& p) { return (1 << p.weight.scales.block_shift) < kDotRun; }

bool suits_registers(const Product& p) {
    const int64_t period = period_of(p.inputs);
    const int64_t rows_of_work = p.outputs + (period - 1) * kRowsForPreparing;
    // A run that rows share could hold a block of another row alone, whose NaN must stay there.
    if (has_short_blocks(p) && period > 1) return false;
    return p.transpose && p.inputs >= kDotRun &&
           p.outputs >= std::max<int64_t>(NibbleDot::kMinOutputs, period) &&
           p.batch * rows_of_work <= NibbleDot::kMaxBatch * p.outputs;
}

template <class T> void multiply_in_registers(const Product& p, const T* x, T* out) {
    if (has_short_blocks(p)) return RowSet<2>(p, 0, x).multiply(out);
    for (int64_t first = 0; first < period_of(p.inputs); ++first)
        RowSet<1>(p, first, x).multiply(out);
}

// ---- Larger batches ----

constexpr int kTileVectors = kRegisters / 8;  // of the batch, in one register tile
constexpr int kTileBatch = kTileVectors * kLanes;
constexpr int kStrip = 12;  // outputs that are decoded together
constexpr int kPanelOutputs = 8 * kStrip;
constexpr int kPanelInputs = 256;
constexpr int kChunkBatch = 256;  // rows of x that share one decoding of W

// A panel's strips each fetch a share of the tile of x that comes next. Left to the hardware, the
// first strip would wait for all of it.
constexpr int kFetchedPerStep = kTileBatch * kStrip / kPanelOutputs;

// sums[r, :] += sum over c of w[r, c] * x[c, :], where w is laid out as W is.
template <int kRows, int kVectors, bool kTranspose>
void multiply_tile(const float* w, const float* x, int64_t depth, float* sums,
                   const float* to_fetch) {
    constexpr int kRowStride = kTranspose ? kPanelInputs : 1,
                  kDepthStride = kTranspose ? 1 : kPanelOutputs;
    Float acc[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
        acc[i / kVectors][i % kVectors] = load(sums + i * kLanes);
    for (int64_t c = 0; c < depth; ++c, x += kVectors * kLanes, w += kDepthStride) {
        prefetch<kToL2>(to_fetch, c * kFetchedPerStep * int{sizeof(float)});
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
            const Float weight = broadcast(w[r * kRowStride]);
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v)
                acc[r][v] = fma(weight, load(x + v * kLanes), acc[r][v]);
        }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
        store(sums + i * kLanes, acc[i / kVectors][i % kVectors]);
}

template <bool kTranspose>
void multiply_strip(const float* w, const float* x, int64_t depth, int64_t width, float* sums,
                    const float* to_fetch) {
    with_constant<kTileVectors>(width / kLanes, [&](auto vectors) {
        constexpr int kRows = kStrip * vectors() <= kRegisters * 3 / 4 ? kStrip : kStrip / 2;
        for (int r = 0; r < kStrip; r += kRows)
            multiply_tile<kRows, vectors(), kTranspose>(w + r * (kTranspose ? kPanelInputs : 1), x,
                                                        depth, sums + r * width, to_fetch);
    });
}

// Some rows of x, cut into tiles of up to kTileBatch rows. A tile is stored as [inputs, width].
struct Chunk {
    float* tiles;
    int64_t batch, inputs;

    int64_t width_at(int64_t first) const {
        return std::min<int64_t>(kTileBatch, ceil_div(batch - first, kLanes) * kLanes);
    }
    float* part_at(int64_t first, int64_t input) const {
        return tiles + first * inputs + input * width_at(first);
    }
    // In the order in which the panels read them.
    const float* part_after(int64_t first, int64_t input, int64_t depth) const {
        if (first + kTileBatch < batch) return part_at(first + kTileBatch, input);
        return part_at(0, (input + depth) % inputs);
    }

    template <class T> void fill(const T* x, int64_t begin, int64_t end) const {
        for (int64_t first = 0; first < batch; first += kTileBatch) {
            const int64_t width = width_at(first);
            float* tile = part_at(first, 0);
            for (int64_t from = begin; from < end; from += 16) {
                const int64_t to = std::min(from + 16, end);
                for (int64_t m = 0; m < width; ++m)
                    for (int64_t c = from; c < to; ++c)
                        tile[c * width + m] =
                            first + m < batch ? to_float(x[(first + m) * inputs + c]) : 0;
            }
        }
    }
};

struct PanelBuffers {
    float weights[kPanelOutputs * kPanelInputs];
    float sums[kPanelOutputs * kChunkBatch];  // for each tile of the chunk, [kPanelOutputs, width]
};

// Adds the product with inputs [input, input + depth) to the sums of `count` outputs.
template <bool kTranspose>
void multiply_panel(const Product& p, const NibbleDecoder& decoder, const Chunk& chunk,
                    int64_t output, int64_t count, int64_t input, int64_t depth,
                    PanelBuffers& buffers) {
    if (!kTranspose) {
        for (int64_t c = 0; c < depth; ++c)
            p.weight.decode(decoder, (input + c) * p.outputs + output, count,
                            buffers.weights + c * kPanelOutputs);
    }
    // A strip that is used once goes to the same place each time, which stays in the L1 cache.
    const int64_t strip_stride = !kTranspose ? 1 : chunk.batch > kTileBatch ? kPanelInputs : 0;
    for (int64_t first = 0; first < chunk.batch; first += kTileBatch) {
        const int64_t width = chunk.width_at(first);
        const float* next = chunk.part_after(first, input, depth);
        for (int64_t j = 0; j < count; j += kStrip) {
            float* strip = buffers.weights + j * strip_stride;
            for (int64_t r = 0;
                 kTranspose && first == 0 && r < std::min<int64_t>(kStrip, count - j); ++r) {
                const int64_t at = (output + j + r) * p.inputs + input;
                for (int line = 0; line < kPanelInputs / 2; line += 64)
                    prefetch<kToL2>(p.weight.packed, (at + depth) / 2 + line);
                p.weight.decode(decoder, at, depth, strip + r * kPanelInputs);
            }
            // A short strip also multiplies stale rows; their sums are never read.
            multiply_strip<kTranspose>(strip, chunk.part_at(first, input), depth, width,
                                       buffers.sums + first * kPanelOutputs + j * width,
                                       next + j / kStrip * kPanelInputs * kFetchedPerStep);
        }
    }
}

template <class T>
void multiply_outputs(const Product& p, const Chunk& chunk, int64_t begin, int64_t end,
                      PanelBuffers& buffers, T* out) {
    const NibbleDecoder decoder(p.weight.table);
    const auto multiply = p.transpose ? multiply_panel<true> : multiply_panel<false>;
    for (int64_t output = begin; output < end; output += kPanelOutputs) {
        const int64_t count = std::min<int64_t>(kPanelOutputs, end - output);
        std::fill_n(buffers.sums, kPanelOutputs * ceil_div(chunk.batch, kLanes) * kLanes, 0.0f);
        for (int64_t input = 0; input < p.inputs; input += kPanelInputs)
            multiply(p, decoder, chunk, output, count, input,
                     std::min<int64_t>(kPanelInputs, p.inputs - input), buffers);
        for (int64_t m = 0; m < chunk.batch; ++m) {
            const int64_t first = m - m % kTileBatch, width = chunk.width_at(first);
            const float* sums = buffers.sums + first * kPanelOutputs + (m - first);
            for (int64_t j = 0; j < count; ++j)
                out[m * p.outputs + output + j] =
                    from_float<T>(sums[j * width] + p.bias[output + j]);
        }
    }
}

template <class T> void multiply_in_panels(const Product& p, const T* x, T* out) {
    const int64_t most_rows = ceil_div(std::min<int64_t>(p.batch, kChunkBatch), kLanes) * kLanes;
    float* tiles = scratch<float, struct InputTiles>(most_rows * p.inputs);
    auto* buffers = scratch<PanelBuffers, PanelBuffers>(p.threads);
    for (int64_t first = 0; first < p.batch; first += kChunkBatch) {
        const Chunk chunk = {tiles, std::min<int64_t>(kChunkBatch, p.batch - first), p.inputs};
        parallel_for(p.threads, p.inputs, [&](int, int64_t begin, int64_t end) {
            chunk.fill(x + first * p.inputs, begin, end);
        });
        // Shares start on whole decoding runs where the outputs lie along the stored rows.
        const int64_t unit = p.transpose ? kStrip : kDecodeRun;
        parallel_for(p.threads, ceil_div(p.outputs, unit),
                     [&](int thread, int64_t begin, int64_t end) {
                         multiply_outputs(p, chunk, begin * unit, std::min(end * unit, p.outputs),
                                          buffers[thread], out + first * p.outputs);
                     });
    }
}

template <class T> void multiply(const Product& p, const T* x, T* out) {
    if (suits_registers(p))
        multiply_in_registers(p, x, out);
    else
        multiply_in_panels(p, x, out);
}

}  // namespace
}  // namespace nybble

int nybble_matmul_4bit(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                       int64_t inputs, int64_t outputs, const uint8_t* packed, NYBBLE_SCALES,
                       const NybbleTable4* table, int64_t transpose, const void* bias,
                       NybbleDtype bias_dtype, void* out) {
    using namespace nybble;
    return guarded_with_dtype(dtype, [&](auto type) {
        using T = decltype(type);
        const Product product = {{packed, NYBBLE_SCALES_OF_PARAMETERS, table->values},
                                 batch,
                                 inputs,
                                 outputs,
                                 transpose != 0,
                                 float_bias(bias, bias_dtype, outputs),
                                 useful_threads(context, batch * inputs * outputs / 4)};
        multiply(product, static_cast<const T*>(x), static_cast<T*>(out));
    });
}
