// The 4-bit product of a small batch, which is bound by memory: each weight is decoded in a
// register and used at once.
#pragma once

#include "cpu/blocks.h"
#include "cpu/four_bit_product.h"

namespace nybble {

constexpr int kDotRows = 4, kDotBatch = 4, kRunBytes = kDotRun / 2;
// Preparing a row of x costs about as much as multiplying it by this many rows of W.
constexpr int kRowsForPreparing = 24;
// From this length on, the next tile would push x out of the L1 cache (measured on Zen 4).
constexpr int kLongRowRuns = 48;

// Rows of W that are this far apart begin equally far into a run of the flattened tensor.
inline int64_t period_of(int64_t inputs) { return kDotRun >> __builtin_ctzll(inputs | kDotRun); }

// How many rows the sets before this one have.
inline int64_t start_of_set(int64_t outputs, int64_t period, int64_t set) {
    return outputs / period * set + std::min(outputs % period, set);
}

// The memory of one thread.
template <class Dot> struct RowBuffers {
    typename Dot::Activations* x;
    float* padded_x;
    float* scales;
    uint8_t* last_row;
};

// One set of such rows. They are read in whole runs, so x is shifted and padded with zeros to suit.
// A run has `kScales` scales: two if blocks are half as long, and otherwise one.
template <class Dot, int kScales> class RowSet {
    using Activations = typename Dot::Activations;

public:
    RowSet(const PackedProduct& p, int64_t first, const RowBuffers<Dot>& buffers)
        : p_(p), first_(first), period_(period_of(p.inputs)), lead_(first * p.inputs % kDotRun),
          runs_(ceil_div(lead_ + p.inputs, kDotRun)), stride_(period_ * p.inputs / kDotRun),
          buffers_(buffers) {}

    template <class T> void prepare(const T* x) const {
        float* padded = buffers_.padded_x;
        std::fill_n(padded, lead_, 0.0f);
        std::fill(padded + lead_ + p_.inputs, padded + runs_ * kDotRun, 0.0f);
        for (int64_t m = 0; m < p_.batch; ++m) {
            to_floats(x + m * p_.inputs, p_.inputs, padded + lead_);
            for (int64_t run = 0; run < runs_; ++run)
                buffers_.x[m * runs_ + run] = Dot::prepare(padded + run * kDotRun);
        }
    }

    // Those of the rows [row, stop) that the set has. In each row of `out`, the sets follow one
    // another, so that threads do not write to the same lines.
    template <class T> void multiply(const Dot& dot, int64_t row, int64_t stop, T* out) const {
        stop = std::min(stop, ceil_div(p_.outputs - first_, period_));
        if (row >= stop) return;
        out += start_of_set(p_.outputs, period_, first_);

        // The tensor may end within its last row's last run.
        const int64_t bytes_left =
            ceil_div(p_.outputs * p_.inputs, 2) - first_run(stop - 1) * kRunBytes;
        if (bytes_left < runs_ * kRunBytes) {
            std::copy_n(packed_at(--stop), bytes_left, buffers_.last_row);
            multiply_rows<1>(dot, stop, buffers_.last_row, out);
        }
        for (; row + kDotRows <= stop; row += kDotRows)
            multiply_rows<kDotRows>(dot, row, packed_at(row), out);
        for (; row < stop; ++row) multiply_rows<1>(dot, row, packed_at(row), out);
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
    void multiply_rows(const Dot& dot, int64_t row, const uint8_t* packed, T* out) const {
        const float* scales = scales_of_rows(row, kRows, buffers_.scales);
        for (int64_t first = 0; first < p_.batch; first += kDotBatch) {
            with_constant<kDotBatch>(p_.batch - first, [&](auto batch) {
                float sums[kDotBatch][kDotRows];
                multiply_tile<kRows, batch()>(dot, packed, scales, buffers_.x + first * runs_,
                                              sums);
                for (int m = 0; m < batch(); ++m) {
                    for (int r = 0; r < kRows; ++r) {
                        const int64_t output = first_ + (row + r) * period_;
                        out[(first + m) * p_.outputs + row + r] =
                            from_float<T>(sums[m][r] + p_.bias[output]);
                    }
                }
            });
        }
    }

    // sums[m][r] for kRows rows of the set, and kBatch rows of x.
    template <int kRows, int kBatch>
    NYBBLE_INLINE void multiply_tile(const Dot& dot, const uint8_t* packed, const float* scales,
                                     const Activations* x, float (*sums)[kDotRows]) const {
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
                const auto weights = dot.template decode<kScales>(
                    packed + r * stride + run * kRunBytes, scales + (r * runs + run) * kScales);
#pragma GCC unroll 4
                for (int m = 0; m < kBatch; ++m)
                    acc[r][m] = dot.accumulate(weights, x[m * runs + run], acc[r][m]);
            }
        }
        for (int r = 0; r < kRows; ++r)
            for (int m = 0; m < kBatch; ++m) sums[m][r] = reduce_add(acc[r][m]) * Dot::kUnit;
    }

    const PackedProduct& p_;
    // The set's first row in W; the values before each row in its first run; a row's runs; and the
    // runs from one row to the next.
    const int64_t first_, period_, lead_, runs_, stride_;
    const RowBuffers<Dot> buffers_;
};

template <class Form> bool suits_registers(const PackedProduct& p) {
    const int64_t period = period_of(p.inputs);
    const int64_t rows_of_work = p.outputs + (period - 1) * kRowsForPreparing;
    // A run that rows share could hold a block of another row alone, whose NaN must stay there.
    if (has_short_blocks(p) && period > 1) return false;
    return p.transpose && p.inputs >= kDotRun &&
           p.outputs >= std::max<int64_t>(Form::Dot::kMinOutputs, period) &&
           p.batch * rows_of_work <= Form::max_batch_in_registers(p) * p.outputs;
}

template <class T> void interleave_sets(const PackedProduct& p, const T* by_set, T* out) {
    const int64_t period = period_of(p.inputs), outputs = p.outputs;
    const auto interleave = [=](int, int64_t begin, int64_t end) {
        const T* from = by_set + begin * outputs;
        for (int64_t m = begin; m < end; ++m)
            for (int64_t set = 0; set < period; ++set)
                for (int64_t j = set; j < outputs; j += period) out[m * outputs + j] = *from++;
    };
    parallel_for(useful_threads(p.threads, p.batch * outputs), p.batch, interleave);
}

// Threads share out the tiles of all sets at once: a set alone can be less work than waking them.
template <class Dot, int kScales, class T>
void multiply_sets(const PackedProduct& p, const T* x, T* out) {
    const int64_t period = period_of(p.inputs);
    const int64_t most_runs = ceil_div(p.inputs + kDotRun - kDotRun / period, kDotRun);
    // A lone set is prepared once for all. Of several, each thread prepares those that it reads.
    const bool is_shared = period == 1;
    const int64_t copies = is_shared ? 1 : p.threads;
    const int64_t x_size = p.batch * most_runs, padded_size = most_runs * kDotRun;
    // The slack keeps threads off each other's lines.
    const int64_t scales_size = kDotRows * most_runs * kScales + 32;
    auto* prepared = scratch<typename Dot::Activations, Dot>(copies * x_size);
    auto* padded = scratch<float, struct PaddedInput>(copies * padded_size);
    auto* scales = scratch<float, struct ScaleBuffers>(p.threads * scales_size);
    auto* last_row = scratch<uint8_t, struct LastRow>(most_runs * kRunBytes);
    T* by_set = is_shared ? out : scratch<T, struct OutputsBySet>(p.batch * p.outputs);
    const auto set_of = [&](int thread, int64_t first) {
        const int copy = is_shared ? 0 : thread;
        return RowSet<Dot, kScales>(p, first,
                                    {prepared + copy * x_size, padded + copy * padded_size,
                                     scales + thread * scales_size, last_row});
    };

    if (is_shared) set_of(0, 0).prepare(x);
    const int64_t tiles = ceil_div(ceil_div(p.outputs, period), kDotRows);  // of a set
    parallel_for(p.threads, period * tiles, [&](int thread, int64_t begin, int64_t end) {
        const Dot dot(p.weight.table);
        while (begin < end) {
            const int64_t tile = begin % tiles, count = std::min(tiles - tile, end - begin);
            const auto set = set_of(thread, begin / tiles);
            if (!is_shared) set.prepare(x);
            set.multiply(dot, tile * kDotRows, (tile + count) * kDotRows, by_set);
            begin += count;
        }
    });
    if (!is_shared) interleave_sets(p, by_set, out);
}

template <class Dot, class T>
void multiply_in_registers(const PackedProduct& p, const T* x, T* out) {
    if (has_short_blocks(p))
        multiply_sets<Dot, 2>(p, x, out);
    else
        multiply_sets<Dot, 1>(p, x, out);
}

}  // namespace nybble
