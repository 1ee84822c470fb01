// What the SYCL libraries have besides the functions of nybble.h.
//
// In all of them `context` is the address of a NybbleQueue, whose device can reach the buffers. A
// call waits for its kernels only on a CPU device.
#pragma once

#include "nybble.h"

typedef struct {
    int64_t address;  // of an in-order sycl::queue
    int64_t is_cpu;
    // Of the tiles that its matrix units multiply, or on a CPU their twin. 0 leaves them unused.
    int64_t matrix_columns;
    int64_t compute_units;  // vector engines on Intel's GPUs, and multiprocessors on NVIDIA's
} NybbleQueue;

// Queues for the devices on which PyTorch has none. They last as long as the process.
NYBBLE_API int nybble_sycl_cpu_queue(int64_t* address);
NYBBLE_API int nybble_sycl_cuda_queue(int64_t device_index, int64_t stream, int64_t* address);

// Fills in the rest of `queue` from its address, and names its device.
NYBBLE_API int nybble_sycl_describe(NybbleQueue* queue, char* name, int64_t size);

// Gives the kernels temporary memory on their device, aligned to 16 bytes and valid for the work
// that the current call puts in its queue. It holds a copy of `contents`, unless that is null. If
// there is no memory, `*memory` is left alone.
typedef void (*NybbleAllocator)(int64_t size, const void* contents, void** memory);
NYBBLE_API void nybble_sycl_set_allocator(NybbleAllocator allocate);

NYBBLE_API int nybble_quantize_unscaled(int64_t context, const void* values, NybbleDtype dtype,
                                        int64_t count, const float* code, uint8_t* codes);
NYBBLE_API int nybble_dequantize_unscaled(int64_t context, const uint8_t* codes, int64_t count,
                                          const float* code, float* out);

NYBBLE_API int nybble_int8_absmax(int64_t context, const void* values, NybbleDtype dtype,
                                  int64_t rows, int64_t columns, float threshold, float* row_stats,
                                  float* col_stats);
NYBBLE_API int nybble_int8_quantize_both_ways(int64_t context, const void* values,
                                              NybbleDtype dtype, int64_t rows, int64_t columns,
                                              const float* row_stats, const float* col_stats,
                                              float threshold, int8_t* by_row, int8_t* by_column);
// `bias` may be null.
NYBBLE_API int nybble_int8_scale_product(int64_t context, const int32_t* product, int64_t rows,
                                         int64_t columns, const float* row_stats,
                                         const float* col_stats, const void* bias,
                                         NybbleDtype bias_dtype, void* out, NybbleDtype dtype);

typedef enum {
    NYBBLE_ROW,
    NYBBLE_COL,
    NYBBLE_COL32,
    NYBBLE_COL_TURING,
    NYBBLE_COL_AMPERE
} NybbleOrder;

// Elements have 1, 2, 4, 8 or 16 bytes. The buffer's sizes include its padding.
NYBBLE_API int nybble_to_layout(int64_t context, const void* matrix, int64_t element_size,
                                int64_t rows, int64_t columns, NybbleOrder order,
                                int64_t buffer_rows, int64_t buffer_columns, void* buffer);
// Column c of `matrix` is the buffer's column indices[c], or its column c if `indices` is null.
NYBBLE_API int nybble_from_layout(int64_t context, const void* buffer, int64_t element_size,
                                  NybbleOrder order, int64_t buffer_rows, int64_t buffer_columns,
                                  const int64_t* indices, int64_t rows, int64_t columns,
                                  void* matrix);

// out[rows, columns] = the CSR matrix * dense. `dense_dtype` counts unless `dense_is_int8`.
NYBBLE_API int nybble_sparse_matmul(int64_t context, const void* dense, int64_t dense_is_int8,
                                    NybbleDtype dense_dtype, const int32_t* rowptr,
                                    const int32_t* colidx, const void* values, NybbleDtype dtype,
                                    int64_t rows, int64_t columns, float* out);

// out[i] = the mean over the chunks of their value of rank ranks[i]. A chunk has at most 4096
// values. `ranks` has 256 entries, and is in the host's memory.
NYBBLE_API int nybble_estimate_quantiles(int64_t context, const void* values, NybbleDtype dtype,
                                         int64_t chunks, int64_t length, const int64_t* ranks,
                                         float* out);
NYBBLE_API int nybble_histogram_2d(int64_t context, const void* source, NybbleDtype dtype,
                                   int64_t count, const int64_t* index1, const int64_t* index2,
                                   int64_t rows, int64_t columns, float* out);
