// The part of quantization that 4 and 8 bits share: walking the blocks and finding their scales.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"
#include "math/scales.h"

namespace nybble {

constexpr int64_t kMaxBlocksize = 4096;

template <class T> float absmax_of(const T* values, int64_t count) {
    Int largest = {};
    for (int64_t i = 0; i < count; i += kLanes)
        largest = max(largest, magnitude_bits(load(values + i)));
    return bit_cast<float>(reduce_max(largest));
}

// Writes each block's absmax, and calls encode(values, normalizer, index of the first value, out)
// to write the codes of a whole block. A partial last block is padded with zeros.
template <int kBits, class T, class Encode>
void quantize_blocks(int64_t threads, const T* values, int64_t count, int64_t blocksize,
                     uint8_t* codes, float* absmax, const Encode& encode) {
    const auto quantize = [&](const T* block, int64_t index, uint8_t* out) {
        absmax[index] = absmax_of(block, blocksize);
        encode(block, Normalizer(absmax[index]), index * blocksize, out);
    };
    const int64_t whole = count / blocksize, block_bytes = blocksize * kBits / 8;
    parallel_for(useful_threads(threads, count), whole, [&](int, int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i)
            quantize(values + i * blocksize, i, codes + i * block_bytes);
    });
    if (const int64_t rest = count % blocksize) {
        T padded[kMaxBlocksize] = {};
        uint8_t padded_codes[kMaxBlocksize];
        std::copy_n(values + whole * blocksize, rest, padded);
        quantize(padded, whole, padded_codes);
        std::copy_n(padded_codes, ceil_div(rest * kBits, 8), codes + whole * block_bytes);
    }
}

// out[i] = code[codes[i]] * scale + offset, without the addition where there is no offset.
template <class T, class... Offset>
void decode_bytes(const uint8_t* codes, int64_t count, const float* code, float scale, T* out,
                  Offset... offset) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes)
        store(out + i, ((lookup_bytes(code, codes + i) * scale) + ... + offset));
    for (; i < count; ++i) out[i] = from_float<T>(((code[codes[i]] * scale) + ... + offset));
}

// The scales of blocks [first, end) as floats. Only nested ones need `buffer`.
inline const float* float_scales(const Scales& scales, int64_t first, int64_t end, float* buffer) {
    if (!scales.nested()) return static_cast<const float*>(scales.absmax) + first;
    for (int64_t block = first; block < end;) {
        const int64_t group = block >> scales.group_shift;
        const int64_t stop = std::min(end, (group + 1) << scales.group_shift);
        decode_bytes(static_cast<const uint8_t*>(scales.absmax) + block, stop - block,
                     scales.nested_code, scales.nested_absmax[group], buffer + (block - first),
                     *scales.nested_offset);
        block = stop;
    }
    return buffer;
}

}  // namespace nybble
