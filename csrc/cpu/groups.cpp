// Dequantizing weights in groups, and their products. A few rows are multiplied as the weights are
// decoded in registers. Sums are float32, and their order does not depend on the number of threads.
#include "cpu/groups.h"

#include "cpu/four_bit_panels.h"
#include "cpu/trellis.h"

#if defined(NYBBLE_ISA_AVX512) || defined(NYBBLE_ISA_AVX2)
#define NYBBLE_HAS_LANES
#include "cpu/groups_in_lanes.h"
#endif

namespace nybble {
namespace {

constexpr int kRows = GroupProduct::kRows;
constexpr int kMaxBatchInRegisters = kLanes == 16 ? 64 : 32;  // measured on Zen 5

// Decodes the columns [begin, end) of a row. `factors` begin with its group `first_group`.
template <class Decoder>
void decode_columns(const GroupedWeight& w, const Factors& factors, int64_t first_group,
                    int64_t row, int64_t begin, int64_t end, float* out) {
    const uint8_t *codes = w.codes + row * w.row_bytes(),
                  *high = w.high_bits + row * w.high_bytes();
    const int64_t group_size = w.group_size;
    int64_t index = begin / group_size;
    for (int64_t column = begin; column < end;) {
        const auto group = Decoder::group_at(factors, index - first_group);
        index += Decoder::kGroupsInRun;
        for (const int64_t stop = std::min(index * group_size, end); column < stop;
             column += kStepColumns, out += kStepColumns) {
            Float values[2];
            Decoder::decode(group, codes, high, column / 2, values);
            for (int half = 0; half < 2; ++half) {
                const Unsigned pairs = Unsigned(lane_numbers() + half * kLanes) >> 1;
                store(out + half * kLanes, (lane_numbers() & 1) == 0 ? picked(values[0], pairs)
                                                                     : picked(values[1], pairs));
            }
        }
    }
}

// Decodes any part of a row that begins and ends with a multiple of 32.
class RowDecoder {
public:
    explicit RowDecoder(const GroupedWeight* w) : w_(*w), factors_(w_, kMostGroups, memory_) {
        decode_ = trellis::decode_columns;
        if (!w_.is_trellis)
            with_decoder(w_, [&](auto decoder) { decode_ = decode_columns<decltype(decoder)>; });
    }

    void operator()(int64_t row, int64_t begin, int64_t count, float* out) const {
        const int64_t unit = w_.outer_scales ? kOuterSize : w_.group_size;
        const int64_t share = unit / w_.group_size;
        for (const int64_t last = begin + count; begin < last; begin += kPiece, out += kPiece) {
            const int64_t end = std::min(begin + kPiece, last), first = begin / unit * share;
            factors_.read(row * w_.per_row() + first, ceil_div(end, unit) * share - first, true);
            decode_(w_, factors_, first, row, begin, end, out);
        }
    }

private:
    static constexpr int kPiece = 1024, kMostGroups = (kPiece + 2 * kOuterSize) / 16;

    const GroupedWeight& w_;
    alignas(64) float memory_[Factors::floats_for(kMostGroups)];
    mutable Factors factors_;
    decltype(&decode_columns<GroupDecoder<4, false>>) decode_;
};

// What the panels need to know of a product, and how they decode its weight.
struct ProductOfGroups {
    struct {
        const GroupedWeight* table;

        void fetch(int64_t first, int64_t count) const {
            if (table->is_trellis) return;  // whose planes are far apart
            const int halves = table->bits == 8 ? 0 : 1;
            for (int64_t byte = 0; byte <= count >> halves; byte += 64)
                prefetch<kToL2>(table->codes, (first >> halves) + byte);
        }
    } weight;
    int64_t batch, inputs, outputs;
    bool transpose;
    const float* bias;
    int threads;
};

struct InGroups : SingleFloats {
    using Decoder = RowDecoder;

    static void decode_inputs(const ProductOfGroups&, const Decoder& decode, int64_t output,
                              int64_t input, int64_t count, float* out) {
        decode(output, input, count, out);
    }
    static void decode_outputs(const ProductOfGroups&, const Decoder& decode, int64_t output,
                               int64_t input, int64_t count, float* out) {
        decode(input, output, count, out);
    }
};

// sums[b][r] = x[b] * W[row + r]. A short tile repeats its last row.
template <class Decoder, int kBatch>
void multiply_tile(const GroupedWeight& w, const Factors& factors, int64_t row, int64_t rows,
                   const float* x, float (*sums)[kRows]) {
    const int64_t pairs = w.columns / 2, run = w.group_size * Decoder::kGroupsInRun / 2;
    const uint8_t *codes[kRows], *high[kRows];
    int64_t first_group[kRows];
    for (int r = 0; r < kRows; ++r) {
        const int64_t own = std::min<int64_t>(r, rows - 1);
        codes[r] = w.codes + (row + own) * w.row_bytes();
        high[r] = w.high_bits + (row + own) * w.high_bytes();
        first_group[r] = own * w.per_row();
    }
    const int64_t ahead = kRows * w.row_bytes(), stride = GroupProduct::arranged_size(w.columns);
    Float acc[kBatch][kRows] = {};
    for (int64_t pair = 0, index = 0; pair < pairs; index += Decoder::kGroupsInRun) {
        typename Decoder::Group groups[kRows];
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r)
            groups[r] = Decoder::group_at(factors, first_group[r] + index);
        const int64_t end = std::min(pair + run, pairs);
        do {
            for (int line = 0; line < Decoder::kCodeBytes; ++line)
                prefetch(codes[0], ahead + pair * Decoder::kCodeBytes * kRows + line * 64);
#pragma GCC unroll 4
            for (int r = 0; r < kRows; ++r) {
                Float values[2];
                Decoder::decode(groups[r], codes[r], high[r], pair, values);
#pragma GCC unroll 4
                for (int b = 0; b < kBatch; ++b) {
                    const float* own = x + b * stride + 2 * pair;
                    acc[b][r] = fma(values[0], load(own), acc[b][r]);
                    acc[b][r] = fma(values[1], load(own + kLanes), acc[b][r]);
                }
            }
        } while ((pair += kLanes) < end);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kBatch * kRows; ++i)
        sums[i / kRows][i % kRows] = reduce_add(acc[i / kRows][i % kRows]);
}

template <class T>
void multiply_in_registers(const ProductOfGroups& p, const GroupedWeight& w, const T* x, T* out) {
    const int64_t stride = GroupProduct::arranged_size(p.inputs);
    float* inputs = scratch<float, struct Arranged>((p.batch + 1) * stride);
    for (int64_t b = 0; b < p.batch; ++b) {
        to_floats(x + b * p.inputs, p.inputs, inputs + b * stride);
        GroupProduct::arrange(w, inputs + b * stride, inputs + b * stride);
    }
    std::fill_n(inputs + p.batch * stride, stride, 0.0f);
    const int64_t size = GroupProduct::floats_for(w);
    float* memory = scratch<float, Factors>(p.threads * size);
    parallel_for(p.threads, ceil_div(w.rows, kRows), [&](int thread, int64_t begin, int64_t end) {
        GroupProduct product(w, memory + thread * size);
        for (int64_t row = begin * kRows; row < end * kRows; row += kRows) {
            const int64_t rows = std::min<int64_t>(kRows, w.rows - row);
            float sums[kMaxBatchInRegisters][kRows];
            product.multiply(row, rows, inputs, p.batch, sums[0], kRows);
            for (int64_t b = 0; b < p.batch; ++b)
                for (int64_t r = 0; r < rows; ++r)
                    out[b * w.rows + row + r] = from_float<T>(sums[b][r] + p.bias[row + r]);
        }
    });
}

template <class Decoder> constexpr bool is_in_lanes() {
#ifdef NYBBLE_HAS_LANES
    return lanes::suits(Decoder::kCodeBits, Decoder::kHasFloats, Decoder::kIsSplit);
#else
    return false;
#endif
}

template <class Decoder, int kBatch> constexpr GroupProduct::Tile tile_for() {
#ifdef NYBBLE_HAS_LANES
    if constexpr (is_in_lanes<Decoder>())
        return lanes::multiply_tile<Decoder::kCodeBits, Decoder::kHasFloats, kBatch>;
    else
#endif
        return multiply_tile<typename Decoder::ForProducts, kBatch>;
}

}  // namespace

GroupProduct::Arrangement GroupProduct::arrangement(const NybbleGroups& layout) {
    if (layout.is_trellis) return kForTrellis;
    bool in_lanes = false;
    with_decoder(layout, [&](auto decoder) { in_lanes = is_in_lanes<decltype(decoder)>(); });
    return in_lanes ? kInLanes : kInHalves;
}

void GroupProduct::arrange(const NybbleGroups& layout, const float* x, float* out) {
    if (layout.is_trellis) return trellis::arrange(x, layout.columns, out);
#ifdef NYBBLE_HAS_LANES
    if (arrangement(layout) == kInLanes) return lanes::arrange(x, layout.columns, out);
#endif
    for (int64_t start = 0; start < layout.columns; start += kStepColumns) {
        float step[kStepColumns];
        std::copy_n(x + start, kStepColumns, step);
#pragma GCC unroll 1
        for (int lane = 0; lane < kLanes; ++lane)
            out[start + lane] = step[2 * lane], out[start + kLanes + lane] = step[2 * lane + 1];
    }
}

GroupProduct::GroupProduct(const GroupedWeight& w, float* memory)
    : w_(w), factors_(w, kRows * w.per_row(), memory) {
    if (w.is_trellis) {
        for (int at = 0; at < kBatch; ++at) tiles_[at] = trellis::tile_for(w.bits, at + 1);
        return;
    }
    with_decoder(w, [&](auto decoder) {
        using Decoder = decltype(decoder);
        tiles_[0] = tile_for<Decoder, 1>(), tiles_[1] = tile_for<Decoder, 2>();
        tiles_[2] = tiles_[3] = tile_for<Decoder, kBatch>();
        folds_ = is_in_lanes<Decoder>() ? !Decoder::kHasFloats : Decoder::ForProducts::kIsFolded;
    });
}

void GroupProduct::multiply(int64_t row, int64_t rows, const float* x, int64_t batch, float* sums,
                            int64_t stride) {
    const int64_t groups = w_.per_row();
    for (const int64_t end = row + rows; row < end; row += kRows, sums += kRows) {
        const int64_t own = std::min<int64_t>(kRows, end - row);
        factors_.read(row * groups, own * groups, false);
        if (folds_) factors_.fold(own * groups);
        for (int64_t first = 0; first < batch; first += kBatch) {
            const int64_t count = std::min<int64_t>(kBatch, batch - first);
            float tile[kBatch][kRows];
            tiles_[count - 1](w_, factors_, row, own, x + first * arranged_size(w_.columns), tile);
            for (int64_t b = 0; b < count; ++b)
                std::copy_n(tile[b], own, sums + (first + b) * stride);
        }
    }
}

}  // namespace nybble

#define NYBBLE_GROUPS                                                                              \
    const NybbleGroups *layout, const uint8_t *codes, const void *scales,                          \
        const uint8_t *high_bits, const uint8_t *zero_points, const void *offsets,                 \
        const void *outer_scales, const void *outer_offsets, const float *divisors
#define NYBBLE_GROUPS_OF_PARAMETERS                                                                \
    {                                                                                              \
        *layout, {                                                                                 \
            codes, scales, high_bits, zero_points, offsets, outer_scales, outer_offsets, divisors  \
        }                                                                                          \
    }

int nybble_dequantize_groups(int64_t context, NYBBLE_GROUPS, void* out, NybbleDtype dtype) {
    using namespace nybble;
    const GroupedWeight w = NYBBLE_GROUPS_OF_PARAMETERS;
    return guarded_with_dtype(dtype, [&](auto type) {
        const int threads = useful_threads(context, w.rows * w.columns);
        float* floats = scratch<float, struct DecodedRows>(threads * w.columns);
        parallel_for(threads, w.rows, [&](int thread, int64_t begin, int64_t end) {
            const RowDecoder decode(&w);
            float* values = floats + thread * w.columns;
            for (int64_t row = begin; row < end; ++row) {
                decode(row, 0, w.columns, values);
                for (int64_t i = 0; i < w.columns; i += kLanes)
                    store(static_cast<decltype(type)*>(out) + row * w.columns + i,
                          load(values + i));
            }
        });
    });
}

int nybble_matmul_groups(int64_t context, NYBBLE_GROUPS, const void* x, NybbleDtype dtype,
                         int64_t batch, int64_t transpose, const void* bias, NybbleDtype bias_dtype,
                         void* out) {
    using namespace nybble;
    const GroupedWeight w = NYBBLE_GROUPS_OF_PARAMETERS;
    return guarded_with_dtype(dtype, [&](auto type) {
        using T = decltype(type);
        const int64_t inputs = transpose ? w.columns : w.rows,
                      outputs = w.rows + w.columns - inputs;
        const ProductOfGroups p = {{&w},
                                   batch,
                                   inputs,
                                   outputs,
                                   transpose != 0,
                                   float_bias(bias, bias_dtype, outputs),
                                   useful_threads(context, batch * inputs * outputs / 4)};
        if (transpose && batch <= kMaxBatchInRegisters)
            multiply_in_registers(p, w, static_cast<const T*>(x), static_cast<T*>(out));
        else
            multiply_in_panels<InGroups>(p, static_cast<const T*>(x), static_cast<T*>(out));
    });
}
