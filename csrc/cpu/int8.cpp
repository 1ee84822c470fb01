// code = rint(value * 127 / absmax of its row), with outliers left out of both.
#include "cpu/int8.h"

#include <limits>

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace nybble {
namespace {

// Calls body(index, values) for each vector of a row; the last is padded with zeros.
template <class T, class Body> void for_vectors(const T* row, int64_t count, const Body& body) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) body(i, load(row + i));
    if (i < count) {
        T padded[kLanes] = {};
        std::copy(row + i, row + count, padded);
        body(i, load(padded));
    }
}

// Returns the row's absmax. No value reaches a `limit` of NaN.
template <class T>
float quantize_row(const T* row, int64_t count, float limit, int8_t* codes, uint8_t* marks) {
    const auto outliers_of = [limit](Float values) {
        return Float(magnitude_bits(values)) >= limit;
    };
    Int largest = {};
    for_vectors(row, count, [&](int64_t i, Float values) {
        const Int outliers = outliers_of(values);
        largest = max(largest, magnitude_bits(values) & ~outliers);
        if (!any(outliers)) return;
        for (int lane = 0; lane < kLanes; ++lane)
            if (outliers[lane]) __atomic_store_n(marks + i + lane, 1, __ATOMIC_RELAXED);
    });
    const float absmax = bit_cast<float>(reduce_max(largest));

    const Normalizer normalize(absmax, 127.0f);
    for_vectors(row, count, [&](int64_t i, Float values) {
        const Float scaled = normalize(values);
        const Int rounded = Int(scaled + kRounder) & (scaled == scaled) & ~outliers_of(values);
        uint8_t bytes[kLanes];
        store_bytes(bytes, rounded);
        if (i + kLanes <= count)
            std::memcpy(codes + i, bytes, kLanes);
        else
            std::memcpy(codes + i, bytes, count - i);
    });
    return absmax;
}

}  // namespace

void quantize_rows(int64_t threads, const void* values, NybbleDtype dtype, int64_t rows,
                   int64_t columns, float threshold, int8_t* codes, float* absmax,
                   uint8_t* outlier_columns) {
    const float limit = threshold > 0 ? threshold : std::numeric_limits<float>::quiet_NaN();
    std::fill_n(outlier_columns, columns, 0);
    with_dtype(dtype, [&](auto type) {
        const auto* matrix = static_cast<const decltype(type)*>(values);
        parallel_for(useful_threads(threads, rows * columns), rows,
                     [&](int, int64_t begin, int64_t end) {
                         for (int64_t row = begin; row < end; ++row)
                             absmax[row] = quantize_row(matrix + row * columns, columns, limit,
                                                        codes + row * columns, outlier_columns);
                     });
    });
}

}  // namespace nybble

int nybble_int8_quantize_rows(int64_t context, const void* values, NybbleDtype dtype, int64_t rows,
                              int64_t columns, float threshold, int8_t* codes, float* absmax,
                              uint8_t* outlier_columns) {
    return nybble::guarded([&] {
        nybble::quantize_rows(context, values, dtype, rows, columns, threshold, codes, absmax,
                              outlier_columns);
    });
}
