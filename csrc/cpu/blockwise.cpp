// Blockwise 8-bit quantization: value = code[byte] * scale of its block.
#include "cpu/blocks.h"
#include "cpu/byte_encoder.h"

namespace nybble {
namespace {

template <class T>
void quantize(int64_t threads, const T* values, int64_t count, const float* code, int64_t blocksize,
              const float* noise, int64_t noise_count, uint8_t* codes, float* absmax) {
    const ByteEncoder& encoder = ByteEncoder::of(code);
    const auto nearest = [&, blocksize](const T* block, Normalizer normalize, int64_t,
                                        uint8_t* out) {
        for (int64_t i = 0; i < blocksize; i += kLanes)
            store_bytes(out + i, encoder.nearest(normalize(load(block + i))));
    };
    const auto stochastic = [&](const T* block, Normalizer normalize, int64_t first, uint8_t* out) {
        int64_t draw = first % noise_count;
        for (int64_t i = 0; i < blocksize; ++i) {
            out[i] = encoder.sorted().stochastic(normalize(to_float(block[i])), noise[draw]);
            if (++draw == noise_count) draw = 0;
        }
    };
    if (noise)
        quantize_blocks<8>(threads, values, count, blocksize, codes, absmax, stochastic);
    else
        quantize_blocks<8>(threads, values, count, blocksize, codes, absmax, nearest);
}

template <class T>
void dequantize(int64_t threads, const uint8_t* codes, int64_t count, const Scales& scales,
                const float* code, T* out) {
    const int64_t blocksize = int64_t{1} << scales.block_shift;
    const auto decode_blocks = [&](int, int64_t begin, int64_t end) {
        for (int64_t block = begin; block < end; ++block) {
            const int64_t first = block * blocksize;
            decode_bytes(codes + first, std::min(blocksize, count - first), code,
                         scales.of_block(block), out + first);
        }
    };
    parallel_for(useful_threads(threads, count), ceil_div(count, blocksize), decode_blocks);
}

}  // namespace
}  // namespace nybble

int nybble_quantize_blockwise(int64_t context, const void* values, NybbleDtype dtype, int64_t count,
                              const float* code, int64_t blocksize, const float* noise,
                              int64_t noise_count, uint8_t* codes, float* absmax) {
    return nybble::guarded_with_dtype(dtype, [&](auto type) {
        nybble::quantize(context, static_cast<const decltype(type)*>(values), count, code,
                         blocksize, noise, noise_count, codes, absmax);
    });
}

int nybble_dequantize_blockwise(int64_t context, const uint8_t* codes, int64_t count, NYBBLE_SCALES,
                                const float* code, void* out, NybbleDtype dtype) {
    return nybble::guarded_with_dtype(dtype, [&](auto type) {
        nybble::dequantize(context, codes, count, NYBBLE_SCALES_OF_PARAMETERS, code,
                           static_cast<decltype(type)*>(out));
    });
}
