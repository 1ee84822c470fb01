// NF4 and FP4 quantization: value = table[nibble] * scale of its block.
#include "cpu/four_bit.h"

#include "cpu/blocks.h"

namespace nybble {
namespace {

template <class T>
void quantize(int64_t threads, const T* values, int64_t count, const NybbleTable4& table,
              int64_t blocksize, uint8_t* packed, float* absmax) {
    const auto encode = [table, blocksize](const T* block, Normalizer normalize, int64_t,
                                           uint8_t* out) {
        for (int64_t i = 0; i < blocksize; i += kLanes) {
            const Float scaled = normalize(load(block + i));
            Int codes = Int{} + table.codes[0];
            for (int rank = 0; rank < 15; ++rank)
                codes = scaled > table.thresholds[rank] ? Int{} + table.codes[rank + 1] : codes;
            store_nibbles(out + i / 2, codes);
        }
    };
    quantize_blocks<4>(threads, values, count, blocksize, packed, absmax, encode);
}

template <class T>
void dequantize(int64_t threads, const PackedTensor& tensor, int64_t count, T* out) {
    const auto decode_runs = [&](int, int64_t begin, int64_t end) {
        const int64_t first = begin * kDecodeRun;
        const int64_t length = std::min(end * kDecodeRun, count) - first;
        if (length > 0) tensor.decode(NibbleDecoder(tensor.table), first, length, out + first);
    };
    parallel_for(useful_threads(threads, count), ceil_div(count, kDecodeRun), decode_runs);
}

}  // namespace
}  // namespace nybble

int nybble_quantize_4bit(int64_t context, const void* values, NybbleDtype dtype, int64_t count,
                         const NybbleTable4* table, int64_t blocksize, uint8_t* packed,
                         float* absmax) {
    return nybble::guarded_with_dtype(dtype, [&](auto type) {
        nybble::quantize(context, static_cast<const decltype(type)*>(values), count, *table,
                         blocksize, packed, absmax);
    });
}

int nybble_dequantize_4bit(int64_t context, const uint8_t* packed, int64_t count, NYBBLE_SCALES,
                           const NybbleTable4* table, void* out, NybbleDtype dtype) {
    return nybble::guarded_with_dtype(dtype, [&](auto type) {
        nybble::dequantize(context, {packed, NYBBLE_SCALES_OF_PARAMETERS, table->values}, count,
                           static_cast<decltype(type)*>(out));
    });
}
