// The decoder's part of the C interface, which only the CPU libraries have. See nybble.h.
#pragma once

#include "nybble.h"

// The ops of ops/decoder.py, whose arguments these follow. `activation` is 0 for SiLU, and 1 for
// GELU by tanh. With `scales`, the cache is int8.
NYBBLE_API int nybble_add_and_norm(int64_t context, const void* x, NybbleDtype dtype, int64_t rows,
                                   int64_t size, const void* own_weight, float factor,
                                   const void* residual, const void* weight, float eps,
                                   float offset, void* total, void* normed);
// The rows of `gate` and `up` are `stride` values apart.
NYBBLE_API int nybble_gated(int64_t context, const void* gate, NybbleDtype dtype, int64_t rows,
                            int64_t size, int64_t stride, const void* up, int64_t activation,
                            void* out);
NYBBLE_API int nybble_rotate_and_store(int64_t context, const void* queries, NybbleDtype dtype,
                                       int64_t rows, int64_t tokens, int64_t heads, int64_t size,
                                       int64_t key_heads, int64_t capacity, void* keys,
                                       void* values, float* scales, const int32_t* lengths,
                                       const void* new_keys, const void* new_values,
                                       const float* rotations, int64_t pairs,
                                       const void* query_weight, const void* key_weight, float eps,
                                       float offset, void* out);
NYBBLE_API int nybble_attend(int64_t context, const void* queries, NybbleDtype dtype, int64_t rows,
                             int64_t tokens, int64_t heads, int64_t size, int64_t key_heads,
                             int64_t capacity, void* keys, void* values, float* scales,
                             const int32_t* lengths, float scale, int64_t window, float softcap,
                             const float* sinks, void* out);

// Floats of any width. Where they are optional, `values` may be null.
typedef struct {
    const void* values;
    NybbleDtype dtype;
} NybbleFloats;

// [outputs, inputs]. Bytes have a float32 `absmax` for each row. Nibbles have scales as in
// nybble.h; their `inputs` and `blocksize` are multiples of 64. Groups are as there too, and may
// have the input that each stored column takes as their `order`, unless they are experts.
typedef enum { NYBBLE_FLOATS, NYBBLE_BYTES, NYBBLE_NIBBLES, NYBBLE_IN_GROUPS } NybbleElements;
typedef struct {
    NybbleElements elements;
    int64_t outputs, inputs;
    NybbleFloats stored;
    const void* absmax;
    const float *nested_absmax, *nested_code, *nested_offset;
    int64_t blocksize, nested_blocksize;
    float table[16];
    NybbleGroups layout;
    NybbleGroupTensors groups;
    const uint32_t* order;
} NybbleMatrix;

// weight(x) + bias + scaling * up(down(x)). The last two are floats. A matrix without outputs is
// left out.
typedef struct {
    NybbleMatrix weight, down, up;
    NybbleFloats bias;
    float scaling;
} NybbleLinear;

// One block's cache, with what is done to the heads on their way in and out.
typedef struct {
    int64_t heads, key_heads, size, capacity;
    void *keys, *values;
    float* scales;
    NybbleDtype dtype;
    const float* rotations;
    int64_t pairs, window;
    NybbleFloats query_norm, key_norm;
    float scale, softcap;
    const float* sinks;
} NybbleAttention;

// `gate_up` and `down` have the rows and biases of one expert after another, and no adapters. If it
// `is_clamped`, gate and up alternate, and give g * sigmoid(steepness * g) * (u + 1), where g is
// held below `limit` and u within it.
typedef struct {
    NybbleLinear router, gate_up, down;
    int64_t chosen, shares_sum_to_one, is_clamped;
    float steepness, limit;
} NybbleMixture;

// The outputs of the layers in an array follow one another: queries, keys, values; gate, up.
typedef struct {
    NybbleFloats before_attention, after_attention, before_mlp, after_mlp;
    NybbleLinear attention_inputs[3], attention_output, mlp_inputs[3], mlp_output;
    NybbleAttention attention;
    NybbleMixture mixture;  // takes the MLP's place if any experts are `chosen`
} NybbleBlock;

typedef struct {
    int64_t blocks, size, activation;
    NybbleFloats last_norm;
    float eps, norm_offset, embedding_factor, residual_factor;
} NybbleModel;

// `count` tokens that go into a row of the cache, from the place `start` on.
typedef struct {
    int64_t row, start, count;
} NybbleSpan;

// A team is the calling thread and its helpers. It is the `context` of the two functions below.
NYBBLE_API int64_t nybble_open_team(int64_t threads);
NYBBLE_API void nybble_close_team(int64_t team);

// Takes the spans' embeddings, [tokens, size], through all blocks and the last norm. `out` gets the
// result for the last token of each span.
NYBBLE_API int nybble_run_blocks(int64_t context, const NybbleModel* model,
                                 const NybbleBlock* blocks, const NybbleSpan* spans,
                                 int64_t span_count, const float* embeddings, float* out);
NYBBLE_API int nybble_run_linear(int64_t context, const NybbleLinear* layer, const float* x,
                                 int64_t tokens, float* out);

// Sets how many threads OpenMP gives the calling thread's later work, PyTorch's included.
NYBBLE_API void nybble_limit_openmp(int64_t threads);
