// Row-wise int8 quantization, which the layer's product also needs.
#pragma once

#include <cstdint>

#include "nybble.h"

namespace nybble {

void quantize_rows(int64_t threads, const void* values, NybbleDtype dtype, int64_t rows,
                   int64_t columns, float threshold, int8_t* codes, float* absmax,
                   uint8_t* outlier_columns);

}  // namespace nybble
