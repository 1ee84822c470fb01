// The exact int8 product, which the layer's kernels build on.
#pragma once

#include "sycl/narrow.h"

namespace nybble {

// out[g, batch, outputs] = a[g, batch, inputs] * transposed b[g, outputs, inputs]
// The rows of both operands are `stride` apart.
void int8_matmul(const Queue& queue, const int8_t* a, const int8_t* b, int64_t matrices,
                 const ProductSizes& sizes, int64_t stride, int32_t* out);

}  // namespace nybble
