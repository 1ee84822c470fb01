// out = a CSR matrix * a dense one. A work-item sums one result, in the order of the entries.
#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {
namespace {

struct SparseRows {
    const int32_t *rowptr, *colidx;
    Floats values;
};

template <class Dense>
void sparse_matmul(const Queue& queue, const SparseRows& sparse, Dense dense, int64_t rows,
                   int64_t columns, float* out) {
    for_each_cell(queue, rows, columns, [=](int64_t row, int64_t column) {
        float sum = 0;
        for (int32_t entry = sparse.rowptr[row]; entry < sparse.rowptr[row + 1]; ++entry) {
            const float factor = dense[sparse.colidx[entry] * columns + column];
            sum = sycl::fma(sparse.values[entry], factor, sum);
        }
        out[row * columns + column] = sum;
    });
}

}  // namespace
}  // namespace nybble

int nybble_sparse_matmul(int64_t context, const void* dense, int64_t dense_is_int8,
                         NybbleDtype dense_dtype, const int32_t* rowptr, const int32_t* colidx,
                         const void* values, NybbleDtype dtype, int64_t rows, int64_t columns,
                         float* out) {
    const nybble::SparseRows sparse{rowptr, colidx, {values, dtype}};
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        if (dense_is_int8)
            nybble::sparse_matmul(queue, sparse, static_cast<const int8_t*>(dense), rows, columns,
                                  out);
        else
            nybble::sparse_matmul(queue, sparse, nybble::Floats{dense, dense_dtype}, rows, columns,
                                  out);
    });
}
