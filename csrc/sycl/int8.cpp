// Row-wise int8: code = rint(value * 127 / absmax of its row), with outliers left out of both.
#include "sycl/int8.h"

#include <limits>

#include "sycl/blocks.h"

namespace nybble {
namespace {

class Outliers {
public:
    // No value reaches a limit of NaN.
    explicit Outliers(float threshold)
        : limit_(threshold > 0 ? threshold : std::numeric_limits<float>::quiet_NaN()) {}

    bool contain(float value) const { return sycl::fabs(value) >= limit_; }
    float removed_from(float value) const { return contain(value) ? 0.0f : value; }

private:
    float limit_;
};

int8_t encode_int8(float value, const Normalizer& normalize) {
    const float scaled = normalize(value);
    return scaled == scaled ? int8_t(int(sycl::rint(sycl::clamp(scaled, -127.0f, 127.0f)))) : 0;
}

// A work-group for each row. `codes` and `marks` may be null; marks are set, and never cleared.
template <class T>
void scan_rows(const Queue& queue, const T* values, int64_t rows, int64_t columns,
               Outliers outliers, int8_t* codes, float* absmax, uint8_t* marks) {
    const bool whole = columns % kRun == 0 && is_aligned<kRun>(values) && is_aligned<kRun>(codes);
    launch(queue, rows, [=](Worker worker) {
        const int64_t first = worker.group_index() * columns;
        const auto for_each_run = [&](const auto& body) {
            with_access(whole, [&](auto access) {
                for (int64_t start = 0; start < columns; start += kGroupSize * kRun) {
                    const int64_t at = start + worker.local_index() * kRun;
                    if (at >= columns) continue;
                    body(access, at,
                         widen_words<T>(load_words<kRun>(access, values + first, at, columns)));
                }
            });
        };
        int32_t largest = 0;
        for_each_run([&](auto, int64_t at, const Run& run) {
            unroll<kRun>([&](int i) {
                largest = sycl::max(largest, magnitude_bits(outliers.removed_from(run[i])));
                if (marks && outliers.contain(run[i])) marks[at + i] = 1;
            });
        });
        const float scale =
            bit_cast<float>(sycl::reduce_over_group(worker.team(), largest, sycl::maximum<>()));
        if (worker.local_index() == 0) absmax[worker.group_index()] = scale;
        if (!codes) return;

        const Normalizer normalize(scale, 127.0f);
        for_each_run([&](auto access, int64_t at, const Run& run) {
            Pack<int8_t, kRun> found;
            unroll<kRun>(
                [&](int i) { found[i] = encode_int8(outliers.removed_from(run[i]), normalize); });
            access.store(codes + first, at, found, columns);
        });
    });
}

void column_absmax(const Queue& queue, Floats values, int64_t rows, int64_t columns,
                   Outliers outliers, float* absmax) {
    constexpr int kBand = 64;
    clear(queue, absmax, columns);
    for_each_cell(queue, ceil_div(rows, kBand), columns, [=](int64_t band, int64_t column) {
        int32_t largest = 0;
        for (int64_t row = band * kBand; row < std::min((band + 1) * kBand, rows); ++row) {
            const float value = outliers.removed_from(values[row * columns + column]);
            largest = sycl::max(largest, magnitude_bits(value));
        }
        // The maximum of integers does not depend on their order.
        Atomic<int32_t>(reinterpret_cast<int32_t*>(absmax)[column]).fetch_max(largest);
    });
}

// Writes the number of marked columns, followed by their indices in ascending order.
void list_marked(const Queue& queue, const uint8_t* marks, int64_t columns, int64_t* list) {
    constexpr int kItems = 256;
    const int64_t share = ceil_div(columns, kItems);
    launch<kItems>(queue, 1, [=](WorkerOf<kItems, kLanes> worker) {
        const int item = int(worker.group().get_local_linear_id());
        const int64_t first = item * share, end = std::min(first + share, columns);
        int64_t count = 0;
        for (int64_t column = first; column < end; ++column) count += marks[column];
        int64_t listed = sycl::exclusive_scan_over_group(worker.group(), count, sycl::plus<>());
        for (int64_t column = first; count && column < end; ++column)
            if (marks[column]) list[++listed] = column;
        if (item == kItems - 1) list[0] = listed;
    });
}

struct Int8Layer {
    ProductSizes sizes;
    const int8_t* weight;
    const float* row_scales;
    Floats bias;
};

struct QuantizedInput {
    Floats values;
    int8_t* codes;
    float* absmax;
    int64_t* outlier_list;  // null without a threshold
};

// Scales the integer product. The outlier columns are taken out of it, and added in floating point.
// `product` has a matrix for each segment of the inputs, and a `Sum` holds their total.
template <class Sum>
void finish_layer(const Queue& queue, const Int8Layer& layer, const QuantizedInput& x,
                  const int32_t* product, WritableFloats out) {
    // So many rows of the batch share each of the scattered reads of the weight.
    constexpr int kBand = std::is_same_v<Shape, IntelShape> ? 4 : 8;
    const int64_t batch = layer.sizes.batch, inputs = layer.sizes.inputs;
    const int64_t outputs = layer.sizes.outputs;
    for_each_cell<768>(queue, ceil_div(batch, kBand), outputs, [=](int64_t band, int64_t output) {
        const int64_t first = band * kBand, listed = x.outlier_list ? x.outlier_list[0] : 0;
        Sum in_integers[kBand] = {};
        float in_floats[kBand] = {};
        for (int64_t outlier = 1; outlier <= listed; ++outlier) {
            const int64_t column = x.outlier_list[outlier];
            const int32_t weight = layer.weight[output * inputs + column];
            unroll<kBand>([&](int i) {
                if (first + i >= batch) return;
                const int64_t at = (first + i) * inputs + column;
                in_integers[i] += x.codes[at] * weight;
                in_floats[i] = sycl::fma(x.values[at], float(weight), in_floats[i]);
            });
        }
        const float scale = layer.row_scales[output] / 127;
        const float bias = layer.bias ? layer.bias[output] : 0.0f;
        unroll<kBand>([&](int i) {
            if (first + i >= batch) return;
            const int64_t at = (first + i) * outputs + output;
            Sum sum = product[at];
            if constexpr (sizeof(Sum) > sizeof(int32_t))
                for (int64_t segment = 1; segment * kInt8Segment < inputs; ++segment)
                    sum += product[segment * batch * outputs + at];
            const float inliers = float(sum - in_integers[i]) * (x.absmax[first + i] / 127);
            out.set(at, (inliers + in_floats[i]) * scale + bias);
        });
    });
}

template <class T>
void int8_linear(const Queue& queue, const T* values, const Int8Layer& layer, float threshold,
                 WritableFloats out) {
    const auto [batch, inputs, outputs] = layer.sizes;
    const bool with_outliers = threshold > 0;
    const int64_t segments = std::max<int64_t>(ceil_div(inputs, kInt8Segment), 1);
    const auto [codes, absmax, product, marks, list] =
        temporaries<int8_t, float, int32_t, uint8_t, int64_t>(
            {batch * inputs, batch, segments * batch * outputs, inputs, inputs + 1});
    if (with_outliers) clear(queue, marks, inputs);
    scan_rows(queue, values, batch, inputs, Outliers(threshold), codes, absmax, marks);
    if (with_outliers) list_marked(queue, marks, inputs, list);
    for (int64_t segment = 0; segment < segments; ++segment) {
        const int64_t start = segment * kInt8Segment;
        const ProductSizes sizes{batch, std::min(kInt8Segment, inputs - start), outputs};
        int8_matmul(queue, codes + start, layer.weight + start, 1, sizes, inputs,
                    product + segment * batch * outputs);
    }
    const QuantizedInput x{{values, out.dtype}, codes, absmax, with_outliers ? list : nullptr};
    const auto finish = segments > 1 ? finish_layer<int64_t> : finish_layer<int32_t>;
    finish(queue, layer, x, product, out);
}

void quantize_both_ways(const Queue& queue, Floats values, int64_t rows, int64_t columns,
                        const float* row_stats, const float* col_stats, Outliers outliers,
                        int8_t* by_row, int8_t* by_column) {
    for_each_cell(queue, rows, columns, [=](int64_t row, int64_t column) {
        const int64_t at = row * columns + column;
        const float value = outliers.removed_from(values[at]);
        by_row[at] = encode_int8(value, Normalizer(row_stats[row], 127.0f));
        by_column[at] = encode_int8(value, Normalizer(col_stats[column], 127.0f));
    });
}

void scale_product(const Queue& queue, const int32_t* product, int64_t rows, int64_t columns,
                   const float* row_stats, const float* col_stats, Floats bias,
                   WritableFloats out) {
    for_each_cell(queue, rows, columns, [=](int64_t row, int64_t column) {
        const int64_t at = row * columns + column;
        const float scaled =
            float(product[at]) * (row_stats[row] / 127) * (col_stats[column] / 127);
        out.set(at, bias ? scaled + bias[column] : scaled);
    });
}

}  // namespace
}  // namespace nybble

int nybble_int8_quantize_rows(int64_t context, const void* values, NybbleDtype dtype, int64_t rows,
                              int64_t columns, float threshold, int8_t* codes, float* absmax,
                              uint8_t* outlier_columns) {
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        nybble::clear(queue, outlier_columns, columns);
        nybble::scan_rows(queue, static_cast<const decltype(type)*>(values), rows, columns,
                          nybble::Outliers(threshold), codes, absmax, outlier_columns);
    });
}

int nybble_int8_absmax(int64_t context, const void* values, NybbleDtype dtype, int64_t rows,
                       int64_t columns, float threshold, float* row_stats, float* col_stats) {
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        const nybble::Outliers outliers(threshold);
        nybble::scan_rows(queue, static_cast<const decltype(type)*>(values), rows, columns,
                          outliers, nullptr, row_stats, nullptr);
        nybble::column_absmax(queue, {values, dtype}, rows, columns, outliers, col_stats);
    });
}

int nybble_int8_quantize_both_ways(int64_t context, const void* values, NybbleDtype dtype,
                                   int64_t rows, int64_t columns, const float* row_stats,
                                   const float* col_stats, float threshold, int8_t* by_row,
                                   int8_t* by_column) {
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::quantize_both_ways(queue, {values, dtype}, rows, columns, row_stats, col_stats,
                                   nybble::Outliers(threshold), by_row, by_column);
    });
}

int nybble_int8_scale_product(int64_t context, const int32_t* product, int64_t rows,
                              int64_t columns, const float* row_stats, const float* col_stats,
                              const void* bias, NybbleDtype bias_dtype, void* out,
                              NybbleDtype dtype) {
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::scale_product(queue, product, rows, columns, row_stats, col_stats,
                              {bias, bias_dtype}, {out, dtype});
    });
}

int nybble_int8_linear(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                       int64_t inputs, int64_t outputs, const int8_t* weight,
                       const float* row_scales, float threshold, const void* bias,
                       NybbleDtype bias_dtype, void* out) {
    const nybble::Int8Layer layer{{batch, inputs, outputs}, weight, row_scales, {bias, bias_dtype}};
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        nybble::int8_linear(queue, static_cast<const decltype(type)*>(x), layer, threshold,
                            {out, dtype});
    });
}
