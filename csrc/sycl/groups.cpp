// 4-bit weights with a scale for each group along a row: value = (level - zero) * scale + offset.
// Rows and groups must be a multiple of 16 long, the codes aligned to 8 bytes, and x or the decoded
// matrix to 16. Without `transpose`, the product takes only what matrix units can multiply.
#include "sycl/four_bit_units.h"
#include "sycl/lane_table.h"
#include "sycl/trellis.h"

namespace nybble {
namespace {

// Scales or offsets, in any of their types.
struct GroupFactors {
    const void* stored;
    const Half* outer;
    NybbleScaleType type;

    // Those of group(0) to group(N - 1). With one branch for all, their loads overlap.
    template <int N, class Group, class OuterGroup>
    Pack<float, N> at(const Group& group, const OuterGroup& outer_group) const {
        Pack<float, N> values;
        const auto read = [&](auto element, const auto& value_of) {
            const auto* all = static_cast<const decltype(element)*>(stored);
            unroll<N>([&](int i) { values[i] = value_of(all[group(i)]); });
        };
        if (type == NYBBLE_SCALE_FLOAT32) {
            read(float{}, [](float value) { return value; });
        } else if (type == NYBBLE_SCALE_FLOAT16 || type == NYBBLE_SCALE_BFLOAT16) {
            read(uint16_t{}, [&](uint16_t bits) {
                const float of_half = widen(Half{bits}), of_bfloat16 = widen(BFloat16{bits});
                return type == NYBBLE_SCALE_FLOAT16 ? of_half : of_bfloat16;
            });
        } else {
            read(uint8_t{}, [](uint32_t byte) { return bit_cast<float>(byte); });
            const auto convert = [&](const auto& value_of) {
                unroll<N>([&](int i) { values[i] = value_of(bit_cast<uint32_t>(values[i])); });
            };
            if (type == NYBBLE_SCALE_INT8)
                convert([](uint32_t byte) { return float(int8_t(byte)); });
            else if (type == NYBBLE_SCALE_UINT8)
                convert([](uint32_t byte) { return power_of_two(byte); });
            else
                convert([](uint32_t byte) { return widen_e4m3(byte); });
        }
        if (outer) unroll<N>([&](int i) { values[i] *= widen(outer[outer_group(i)]); });
        return values;
    }

private:
    // The least is subnormal, and the greatest byte means NaN.
    static float power_of_two(uint32_t byte) {
        return bit_cast<float>(byte == 255 ? 0x7fc00000 : byte ? byte << 23 : 1u << 22);
    }
};

// The interface is that of BlockedNibbles. The even column is in the low nibble.
struct GroupedNibbles {
    const uint8_t *packed, *zero_points;
    GroupFactors scales, offsets;
    const float* divisors;
    int group_size, groups_in_row, zero_point;
    Pack<float, 16> table;

    static constexpr int kRun = 16;

    static constexpr int shift_of(int element) { return 4 * element; }

    struct Stored {
        float zero, scale, offset;

        float operator()(float level) const { return (level - zero) * scale + offset; }
    };

    // A product needs no exact bits, so it spends one operation on a weight.
    struct Factors {
        float scale, base;

        float operator()(float level) const { return sycl::fma(level, scale, base); }
    };

    template <int N>
    void fetch(const int (&rows)[N], int column, int columns, Stored (&stored)[N]) const {
        const int in_row = unsigned(column) / group_size;
        const auto group = [&](int i) { return int64_t{rows[i]} * groups_in_row + in_row; };
        const auto outer_group = [&](int i) { return (int64_t{rows[i]} * columns + column) >> 8; };
        const auto found = scales.at<N>(group, outer_group);
        // Adding -0 changes nothing, not even the sign of a zero.
        unroll<N>([&](int i) { stored[i] = {float(zero_point), found[i], -0.0f}; });
        if (zero_points) unroll<N>([&](int i) { stored[i].zero = zero_points[group(i)]; });
        if (divisors) unroll<N>([&](int i) { stored[i].scale /= divisors[rows[i]]; });
        if (!offsets.stored) return;
        const auto added = offsets.at<N>(group, outer_group);
        unroll<N>([&](int i) { stored[i].offset = added[i]; });
    }

    template <int N> void fetch(int row, int column, int columns, Stored (&stored)[N]) const {
        int rows[N];
        unroll<N>([&](int i) { rows[i] = row + i; });
        fetch(rows, column, columns, stored);
    }

    template <int N> void factors_of(const Stored (&stored)[N], Factors (&factors)[N]) const {
        unroll<N>([&](int i) {
            const Stored& own = stored[i];
            factors[i] = {own.scale, sycl::fma(-own.zero, own.scale, own.offset)};
        });
    }
};

GroupedNibbles describe(const NybbleGroups& layout, const uint8_t* codes, const void* scales,
                        const uint8_t* zero_points, const void* offsets, const void* outer_scales,
                        const void* outer_offsets, const float* divisors) {
    if (layout.bits != 4) throw std::invalid_argument("the SYCL kernels take groups of 4 bits");
    constexpr float kMagnitudes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};  // of E2M1
    Pack<float, 16> table;
    for (int code = 0; code < 16; ++code)
        table[code] = layout.is_float ? (code < 8 ? 1 : -1) * kMagnitudes[code % 8] : float(code);
    return {codes,
            zero_points,
            {scales, static_cast<const Half*>(outer_scales), layout.scale_type},
            {offsets, static_cast<const Half*>(outer_offsets), layout.offset_type},
            divisors,
            int(layout.group_size),
            int(ceil_div(layout.columns, layout.group_size)),
            layout.zero_point,
            table};
}

trellis::Codes describe_trellis(const NybbleGroups& layout, const uint8_t* codes,
                                const void* scales, const float* divisors) {
    return {reinterpret_cast<const uint32_t*>(codes), static_cast<const uint8_t*>(scales), divisors,
            layout.bits, int(ceil_div(layout.columns, trellis::kBlock))};
}

constexpr int kWordCodes = 8;
using WordValues = Pack<float, kWordCodes>;

template <class Factors>
WordValues decode_word(const LaneTable<float>& table, uint32_t word, const Factors& factors) {
    WordValues values;
    unroll<kWordCodes>([&](int i) { values[i] = factors(table[word >> 4 * i]); });
    return values;
}

// A sub-group takes a piece of one row.
void dequantize_groups(const Queue& queue, const GroupedNibbles& weights, int64_t rows, int columns,
                       WritableFloats out) {
    const int64_t pieces = ceil_div(columns, Shape::kStretch);
    launch_sub_groups<1024>(queue, rows * pieces, [=](Worker worker) {
        const LaneTable table(worker, weights.table);
        const int64_t row = worker.global_sub_group() / pieces;
        const int first = int(worker.global_sub_group() - row * pieces) * Shape::kStretch;
        const int end = row < rows ? std::min(first + Shape::kStretch, columns) : 0;
#pragma nounroll
        for (int start = first; start < end; start += kLanes * kWordCodes) {
            // Lanes past the row's end still serve the table, so they repeat its last word.
            const int mine = start + worker.lane() * kWordCodes;
            const int column = std::min(mine, end - kWordCodes);
            const int64_t at = row * columns + column;
            const uint32_t word = reinterpret_cast<const uint32_t*>(weights.packed)[at >> 3];
            GroupedNibbles::Stored stored[1];
            weights.fetch(int(row), column, columns, stored);
            const auto values = decode_word(table, word, stored[0]);
            if (mine >= end) continue;
            with_dtype(out.dtype, [&](auto type) {
                using T = decltype(type);
                Whole::store(static_cast<T*>(out.data), at, narrow<T>(values));
            });
        }
    });
}

template <int kBatch>
void narrow_groups(const Queue& queue, Floats x, const ProductOf<GroupedNibbles>& product) {
    constexpr int kWords = 2, kLaneCodes = kWords * kWordCodes;
    const auto make_step = [=](const Worker& worker) {
        return [&, lane = worker.lane(), table = LaneTable(worker, product.weights.table)](
                   NarrowTile<float, kBatch>& tile, int start) {
            // Lanes past the row's end still serve the table, so they repeat the first lane's work.
            const int inputs = int(product.sizes.inputs);
            const bool active = start + lane * kLaneCodes < inputs;
            const int first = start + (active ? lane * kLaneCodes : 0);
            Pack<uint32_t, kWords> words[kNarrowRows];
            GroupedNibbles::Stored stored[kNarrowRows];
            GroupedNibbles::Factors factors[kNarrowRows];
            unroll<kNarrowRows>([&](int r) {
                words[r] =
                    Whole::load<kWords>(reinterpret_cast<const uint32_t*>(product.weights.packed),
                                        (int64_t{tile.rows[r]} * inputs + first) >> 3);
            });
            product.weights.fetch(tile.rows, first, inputs, stored);
            product.weights.factors_of(stored, factors);
#pragma nounroll
            for (int word = 0; word < kWords; ++word) {
                WordValues values[kBatch];
                with_dtype(x.dtype, [&](auto type) {
                    unroll<kBatch>([&](int b) {
                        const auto* row =
                            static_cast<const decltype(type)*>(x.data) + tile.x_rows[b];
                        values[b] = load_floats<kWordCodes>(row, first + word * kWordCodes);
                    });
                });
                unroll<kNarrowRows>([&](int r) {
                    const auto weights =
                        decode_word(table, word ? words[r][1] : words[r][0], factors[r]);
                    unroll<kBatch>([&](int b) {
                        float sum = tile.sums[r][b];
                        unroll<kWordCodes>(
                            [&](int i) { sum = sycl::fma(weights[i], values[b][i], sum); });
                        tile.sums[r][b] = active ? sum : tile.sums[r][b];
                    });
                });
            }
        };
    };
    launch_narrow<float, kBatch, kLaneCodes * kLanes>(
        queue, product.sizes, make_step,
        [=](int x_row, int output, float sum) { product.store(x_row, output, sum); });
}

template <class T>
void matmul_groups(const Queue& queue, const T* x, const ProductOf<GroupedNibbles>& product,
                   bool transpose) {
    const bool is_one_row = transpose && product.sizes.batch == 1;
    if (!is_one_row && on_units::try_multiply(queue, x, product, transpose)) return;
    if (!transpose) throw std::invalid_argument("this product needs matrix units");
    with_batch_tile(product.sizes.batch, [&](auto rows) {
        narrow_groups<rows>(queue, {x, product.out.dtype}, product);
    });
}

}  // namespace
}  // namespace nybble

int nybble_dequantize_groups(int64_t context, const NybbleGroups* layout, const uint8_t* codes,
                             const void* scales, const uint8_t*, const uint8_t* zero_points,
                             const void* offsets, const void* outer_scales,
                             const void* outer_offsets, const float* divisors, void* out,
                             NybbleDtype dtype) {
    using namespace nybble;
    return on_queue(context, [&](const Queue& queue) {
        if (layout->is_trellis)
            return trellis::dequantize(queue, describe_trellis(*layout, codes, scales, divisors),
                                       layout->rows, int(layout->columns), {out, dtype});
        const auto weights = describe(*layout, codes, scales, zero_points, offsets, outer_scales,
                                      outer_offsets, divisors);
        dequantize_groups(queue, weights, layout->rows, int(layout->columns), {out, dtype});
    });
}

int nybble_matmul_groups(int64_t context, const NybbleGroups* layout, const uint8_t* codes,
                         const void* scales, const uint8_t*, const uint8_t* zero_points,
                         const void* offsets, const void* outer_scales, const void* outer_offsets,
                         const float* divisors, const void* x, NybbleDtype dtype, int64_t batch,
                         int64_t transpose, const void* bias, NybbleDtype bias_dtype, void* out) {
    using namespace nybble;
    if (layout->is_trellis) {
        return on_queue(context, [&](const Queue& queue) {
            if (!transpose)
                throw std::invalid_argument("trellis codes must be decoded for this product");
            const ProductOf<trellis::Codes> product{
                {batch, layout->columns, layout->rows},
                describe_trellis(*layout, codes, scales, divisors),
                {bias, bias_dtype},
                {out, dtype}};
            with_batch_tile(
                batch, [&](auto rows) { trellis::multiply<rows>(queue, {x, dtype}, product); });
        });
    }
    return on_queue(context, dtype, [&](const Queue& queue, auto type) {
        const ProductOf<GroupedNibbles> product{{batch, transpose ? layout->columns : layout->rows,
                                                 transpose ? layout->rows : layout->columns},
                                                describe(*layout, codes, scales, zero_points,
                                                         offsets, outer_scales, outer_offsets,
                                                         divisors),
                                                {bias, bias_dtype},
                                                {out, dtype}};
        matmul_groups(queue, static_cast<const decltype(type)*>(x), product, transpose);
    });
}
