// The C interface of nybble's native libraries. It does not depend on PyTorch.
//
// The ops in Python have checked every argument: buffers are contiguous, their sizes agree, and
// block sizes are powers of two from 32 to 4096. A function returns 0 on success; otherwise
// nybble_last_error() describes the failure. For the CPU libraries `context` is the number of
// threads to use; for the others see nybble_sycl.h.
//
// Python reads both headers too. So they are plain C, with no macro but NYBBLE_API.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define NYBBLE_API extern "C" __declspec(dllexport)
#else
#define NYBBLE_API extern "C" __attribute__((visibility("default")))
#endif

// Raise this with any change below or in nybble_sycl.h, and the loader's copy with it.
enum { NYBBLE_ABI_VERSION = 9 };

typedef enum { NYBBLE_FLOAT32, NYBBLE_FLOAT16, NYBBLE_BFLOAT16 } NybbleDtype;

// A 4-bit code. A value above exactly `rank` thresholds is nearest to `codes[rank]`.
typedef struct {
    float values[16];
    float thresholds[15];
    int32_t codes[16];
} NybbleTable4;

NYBBLE_API int nybble_abi_version();
NYBBLE_API const char* nybble_last_error();

// Of the CPU libraries only. The portable one knows the fastest build that this machine can run.
NYBBLE_API const char* nybble_best_isa();

// `noise` is null for rounding to nearest.
NYBBLE_API int nybble_quantize_blockwise(int64_t context, const void* values, NybbleDtype dtype,
                                         int64_t count, const float* code, int64_t blocksize,
                                         const float* noise, int64_t noise_count, uint8_t* codes,
                                         float* absmax);
// Here and below, `absmax` is float32, or uint8 when `nested_absmax` is not null.
NYBBLE_API int nybble_dequantize_blockwise(int64_t context, const uint8_t* codes, int64_t count,
                                           const void* absmax, int64_t blocksize,
                                           const float* nested_absmax, const float* nested_code,
                                           const float* nested_offset, int64_t nested_blocksize,
                                           const float* code, void* out, NybbleDtype dtype);

NYBBLE_API int nybble_quantize_4bit(int64_t context, const void* values, NybbleDtype dtype,
                                    int64_t count, const NybbleTable4* table, int64_t blocksize,
                                    uint8_t* packed, float* absmax);
NYBBLE_API int nybble_dequantize_4bit(int64_t context, const uint8_t* packed, int64_t count,
                                      const void* absmax, int64_t blocksize,
                                      const float* nested_absmax, const float* nested_code,
                                      const float* nested_offset, int64_t nested_blocksize,
                                      const NybbleTable4* table, void* out, NybbleDtype dtype);

// out[batch, outputs] = x[batch, inputs] * W + bias. W is stored as [outputs, inputs] if
// `transpose`, else as [inputs, outputs]. `bias` may be null.
NYBBLE_API int nybble_matmul_4bit(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                                  int64_t inputs, int64_t outputs, const uint8_t* packed,
                                  const void* absmax, int64_t blocksize, const float* nested_absmax,
                                  const float* nested_code, const float* nested_offset,
                                  int64_t nested_blocksize, const NybbleTable4* table,
                                  int64_t transpose, const void* bias, NybbleDtype bias_dtype,
                                  void* out);

// Of the CPU libraries only: that product for each of `rows` rows, by the matrix and the bias that
// `choices` names among `experts`, or zeros if it names none. So many rows in turn as
// `rows_for_input` read one row of x. A matrix is a whole number of blocks.
NYBBLE_API int nybble_grouped_matmul_4bit(
    int64_t context, const void* x, NybbleDtype dtype, const int64_t* choices, int64_t rows,
    int64_t rows_for_input, int64_t experts, int64_t inputs, int64_t outputs, const uint8_t* packed,
    const void* absmax, int64_t blocksize, const float* nested_absmax, const float* nested_code,
    const float* nested_offset, int64_t nested_blocksize, const NybbleTable4* table,
    int64_t transpose, const void* bias, NybbleDtype bias_dtype, void* out);

// A matrix with a scale for each group along a row. formats/groups.py describes its tensors, of
// which all but `codes` and `scales` may be null. `columns` is a positive multiple of 32. So is
// `group_size`, which may also be 16 for floats of 4 bits and integers of 6. Trellis codes fill
// whole groups of 64.
typedef enum {
    NYBBLE_SCALE_FLOAT32,
    NYBBLE_SCALE_FLOAT16,
    NYBBLE_SCALE_BFLOAT16,
    NYBBLE_SCALE_FLOAT8_E4M3FN,
    NYBBLE_SCALE_INT8,
    NYBBLE_SCALE_UINT8
} NybbleScaleType;
typedef struct {
    int64_t rows, columns, group_size;
    int32_t bits, is_float, is_trellis, zero_point;
    NybbleScaleType scale_type, offset_type;
} NybbleGroups;
typedef struct {
    const uint8_t* codes;
    const void* scales;
    const uint8_t *high_bits, *zero_points;
    const void *offsets, *outer_scales, *outer_offsets;
    const float* divisors;
} NybbleGroupTensors;

NYBBLE_API int nybble_dequantize_groups(int64_t context, const NybbleGroups* layout,
                                        const uint8_t* codes, const void* scales,
                                        const uint8_t* high_bits, const uint8_t* zero_points,
                                        const void* offsets, const void* outer_scales,
                                        const void* outer_offsets, const float* divisors, void* out,
                                        NybbleDtype dtype);
// out = x * W + bias, with W transposed if `transpose`. `bias` may be null.
NYBBLE_API int nybble_matmul_groups(int64_t context, const NybbleGroups* layout,
                                    const uint8_t* codes, const void* scales,
                                    const uint8_t* high_bits, const uint8_t* zero_points,
                                    const void* offsets, const void* outer_scales,
                                    const void* outer_offsets, const float* divisors, const void* x,
                                    NybbleDtype dtype, int64_t batch, int64_t transpose,
                                    const void* bias, NybbleDtype bias_dtype, void* out);

// Codes against each row's absmax. With a positive `threshold`, an entry whose magnitude reaches
// it gets the code 0, and sets its column in `outlier_columns`; the other columns are cleared.
NYBBLE_API int nybble_int8_quantize_rows(int64_t context, const void* values, NybbleDtype dtype,
                                         int64_t rows, int64_t columns, float threshold,
                                         int8_t* codes, float* absmax, uint8_t* outlier_columns);

// out[g, batch, outputs] = a[g, batch, inputs] * transposed b[g, outputs, inputs], exactly.
// `inputs` is below 2^17, so that every sum fits.
NYBBLE_API int nybble_int8_matmul(int64_t context, const int8_t* a, const int8_t* b,
                                  int64_t matrices, int64_t batch, int64_t inputs, int64_t outputs,
                                  int32_t* out);

// LLM.int8: out[batch, outputs] = x[batch, inputs] * transposed W + bias. `bias` may be null.
NYBBLE_API int nybble_int8_linear(int64_t context, const void* x, NybbleDtype dtype, int64_t batch,
                                  int64_t inputs, int64_t outputs, const int8_t* weight,
                                  const float* row_scales, float threshold, const void* bias,
                                  NybbleDtype bias_dtype, void* out);

// Python finds a rule's kernel and a codec here by their names.
typedef enum {
    NYBBLE_ADAM,
    NYBBLE_ADEMAMIX,
    NYBBLE_MOMENTUM,
    NYBBLE_RMSPROP,
    NYBBLE_LION
} NybbleRule;
typedef enum {
    NYBBLE_STATE_FLOAT,
    NYBBLE_STATE_BLOCKWISE,
    NYBBLE_STATE_PER_TENSOR,
    NYBBLE_STATE_FOUR_BIT = 4
} NybbleStorage;

// What all tensors of an optimizer step share. `slots` has a bit for each state tensor in use.
// The floats are the `Coefficients` of formats/state/rules.py. If `live`, `controls` has the rows
// from NYBBLE_SKIP on too, and its coefficients replace these.
typedef struct {
    NybbleRule rule;
    NybbleStorage storage;
    NybbleDtype param_dtype, grad_dtype;
    int32_t slots, skip_zeros, stochastic, live;
    float lr, gradient_scale, coupled_decay, shrink, eps;
    float keep1, gain1, keep2, gain2, keep3, gain3, weight1, weight2, extra_weight;
} NybbleUpdate;

// The rows of `table`, `controls` and the measures, each of which has a column for each tensor.
// A row about state is the first of three. The table is in host memory; `controls` may be null.
enum { NYBBLE_COUNTS, NYBBLE_STREAMS, NYBBLE_PARAMS, NYBBLE_GRADS, NYBBLE_STATES };
enum { NYBBLE_STATE_SCALES = NYBBLE_STATES + 3, NYBBLE_TABLE_ROWS = NYBBLE_STATE_SCALES + 3 };
enum { NYBBLE_GRADIENT_FACTOR, NYBBLE_DIRECTION_FACTOR, NYBBLE_NEW_MAXIMA };
enum { NYBBLE_SKIP = NYBBLE_NEW_MAXIMA + 3, NYBBLE_DRAW, NYBBLE_COEFFICIENTS };
enum { NYBBLE_GRADIENT_SQUARES, NYBBLE_PARAM_SQUARES, NYBBLE_DIRECTION_SQUARES };
enum { NYBBLE_MEASURED_MAXIMA = 3, NYBBLE_MEASURES = NYBBLE_MEASURED_MAXIMA + 3 };

NYBBLE_API int nybble_optimizer_step(int64_t context, const NybbleUpdate* update,
                                     const int64_t* table, int64_t tensors, const float* controls);
// Writes the measures of the step that these arguments would take, and changes nothing else.
NYBBLE_API int nybble_optimizer_measure(int64_t context, const NybbleUpdate* update,
                                        const int64_t* table, int64_t tensors,
                                        const float* controls, float* out);
