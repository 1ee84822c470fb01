// Blockwise 8-bit quantization: value = code[byte] * scale of its block.
#include "sycl/blocks.h"
#include "sycl/byte_encoder.h"
#include "sycl/whole_tiles.h"

namespace nybble {
namespace {

template <class T>
void quantize_bytes(const Queue& queue, const T* values, int64_t count, const float* code,
                    int64_t blocksize, uint8_t* codes, float* absmax) {
    if constexpr (!Shape::kLanesAreWords) {
        const auto fill = [=](const Worker& worker, Ranks<kCodeSize>& ranks) {
            ByteEncoder& encoder = worker.local<ByteEncoder>();
            encoder.build(worker, code);
            for (int i = worker.local_index(); i < kCodeSize; i += kGroupSize) {
                ranks.codes[i] = encoder.sorted.code_of_rank[i];
                if (i < kCodeSize - 1) ranks.thresholds[i] = encoder.sorted.threshold(i);
            }
        };
        const int64_t done =
            quantize_whole_tiles<8>(queue, values, count, blocksize, codes, absmax, fill);
        values += done, count -= done, codes += done, absmax += done / blocksize;
    }
    const int block_shift = log2_of(blocksize);
    launch_sub_groups<896>(queue, ceil_div(count, stretch_for(blocksize)), [=](Worker worker) {
        ByteEncoder& encoder = worker.local<ByteEncoder>();
        encoder.build(worker, code);
        const auto encode = [&](const Run& scaled, int64_t) {
            Codes<8> found;
            unroll<kRun>([&](int i) { found[i] = encoder.nearest(scaled[i]); });
            return found;
        };
        quantize_stretch<8>(worker, values, count, block_shift, codes, absmax, encode);
    });
}

template <class T>
void quantize_bytes_stochastically(const Queue& queue, const T* values, int64_t count,
                                   const float* code, int64_t blocksize, const float* noise,
                                   int64_t noise_count, uint8_t* codes, float* absmax) {
    const int block_shift = log2_of(blocksize);
    launch_sub_groups<896>(queue, ceil_div(count, stretch_for(blocksize)), [=](Worker worker) {
        ByteEncoder& encoder = worker.local<ByteEncoder>();
        encoder.build(worker, code);
        const auto encode = [&](const Run& scaled, int64_t first) {
            Codes<8> found;
            int64_t draw = first % noise_count;
            unroll<kRun>([&](int i) {
                found[i] = encoder.sorted.stochastic(scaled[i], noise[draw]);
                if (++draw == noise_count) draw = 0;
            });
            return found;
        };
        quantize_stretch<8>(worker, values, count, block_shift, codes, absmax, encode);
    });
}

template <class T>
void dequantize_bytes(const Queue& queue, const uint8_t* codes, int64_t count, const Scales& scales,
                      const float* code, T* out) {
    launch_sub_groups<1024>(queue, ceil_div(count, Shape::kStretch), [=](Worker worker) {
        auto& entries = worker.local<Pack<float, kCodeSize>>();
        copy_code(worker, code, entries.items);
        dequantize_stretch<8>(worker, codes, count, scales, out, [&](const Codes<8>& loaded) {
            Run values;
            unroll<kRun>([&](int i) { values[i] = entries[loaded[i]]; });
            return values;
        });
    });
}

void quantize_unscaled(const Queue& queue, Floats values, int64_t count, const float* code,
                       uint8_t* codes) {
    launch_sub_groups(queue, ceil_div(count, Shape::kStretch), [=](Worker worker) {
        ByteEncoder& encoder = worker.local<ByteEncoder>();
        encoder.build(worker, code);
        const int64_t first = worker.global_sub_group() * Shape::kStretch;
        const int64_t end = std::min(first + Shape::kStretch, count);
        for (int64_t at = first + worker.lane(); at < end; at += kLanes)
            codes[at] = encoder.nearest(values[at]);
    });
}

}  // namespace
}  // namespace nybble

int nybble_quantize_blockwise(int64_t context, const void* values, NybbleDtype dtype, int64_t count,
                              const float* code, int64_t blocksize, const float* noise,
                              int64_t noise_count, uint8_t* codes, float* absmax) {
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        const auto* typed = static_cast<const decltype(type)*>(values);
        if (noise)
            nybble::quantize_bytes_stochastically(queue, typed, count, code, blocksize, noise,
                                                  noise_count, codes, absmax);
        else
            nybble::quantize_bytes(queue, typed, count, code, blocksize, codes, absmax);
    });
}

int nybble_dequantize_blockwise(int64_t context, const uint8_t* codes, int64_t count, NYBBLE_SCALES,
                                const float* code, void* out, NybbleDtype dtype) {
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        nybble::dequantize_bytes(queue, codes, count, NYBBLE_SCALES_OF_PARAMETERS, code,
                                 static_cast<decltype(type)*>(out));
    });
}

int nybble_quantize_unscaled(int64_t context, const void* values, NybbleDtype dtype, int64_t count,
                             const float* code, uint8_t* codes) {
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::quantize_unscaled(queue, {values, dtype}, count, code, codes);
    });
}

int nybble_dequantize_unscaled(int64_t context, const uint8_t* codes, int64_t count,
                               const float* code, float* out) {
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::for_each_index(queue, count, [=](int64_t at) { out[at] = code[codes[at]]; });
    });
}
