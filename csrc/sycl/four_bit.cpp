// NF4 and FP4 quantization: value = table[nibble] * scale of its block.
#include "sycl/blocks.h"
#include "sycl/nibbles.h"
#include "sycl/whole_tiles.h"

namespace nybble {
namespace {

template <class T>
void quantize_nibbles(const Queue& queue, const T* values, int64_t count, const NybbleTable4& table,
                      int64_t blocksize, uint8_t* packed, float* absmax) {
    if constexpr (!Shape::kLanesAreWords) {
        const auto fill = [=](const Worker& worker, Ranks<16>& ranks) {
            unroll<16>([&](int i) {
                if (worker.local_index() != i) return;
                ranks.codes[i] = uint8_t(table.codes[i]);
                if (i < 15) ranks.thresholds[i] = table.thresholds[i];
            });
        };
        const int64_t done =
            quantize_whole_tiles<4>(queue, values, count, blocksize, packed, absmax, fill);
        values += done, count -= done, packed += done / 2, absmax += done / blocksize;
    }
    Pack<float, 16> all_thresholds{};
    std::copy_n(table.thresholds, 15, all_thresholds.items);
    const auto all_codes = bit_cast<Pack<int32_t, 16>>(table.codes);
    const int block_shift = log2_of(blocksize);
    launch_sub_groups<896>(queue, ceil_div(count, stretch_for(blocksize)), [=](Worker worker) {
        const LaneTable thresholds(worker, all_thresholds);
        const LaneTable code_of_rank(worker, all_codes);
        const auto encode = [&](const Run& scaled, int64_t) {
            uint32_t bytes = 0;
            unroll<kRun>([&](int i) {
                // A binary search, whose first two steps need no other lane.
                const bool upper = all_thresholds[7] < scaled[i];
                const float quartile = upper ? all_thresholds[11] : all_thresholds[3];
                uint32_t rank = (upper ? 8 : 0) + (quartile < scaled[i] ? 4 : 0);
                rank += thresholds[rank + 1] < scaled[i] ? 2 : 0;
                rank += thresholds[rank] < scaled[i];
                bytes |= uint32_t(code_of_rank[rank]) << 4 * (i ^ 1);
            });
            return bit_cast<Codes<4>>(WordOf<kRun / 2>(bytes));
        };
        quantize_stretch<4>(worker, values, count, block_shift, packed, absmax, encode);
    });
}

template <class T>
void dequantize_nibbles(const Queue& queue, const uint8_t* packed, int64_t count,
                        const Scales& scales, const Pack<float, 16>& values, T* out) {
    launch_sub_groups(queue, ceil_div(count, Shape::kStretch), [=](Worker worker) {
        const LaneTable table(worker, values);
        dequantize_stretch<4>(worker, packed, count, scales, out, [&](const Codes<4>& loaded) {
            return decode_nibbles<kRun / 2>(table, bit_cast<WordOf<kRun / 2>>(loaded));
        });
    });
}

}  // namespace
}  // namespace nybble

int nybble_quantize_4bit(int64_t context, const void* values, NybbleDtype dtype, int64_t count,
                         const NybbleTable4* table, int64_t blocksize, uint8_t* packed,
                         float* absmax) {
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        nybble::quantize_nibbles(queue, static_cast<const decltype(type)*>(values), count, *table,
                                 blocksize, packed, absmax);
    });
}

int nybble_dequantize_4bit(int64_t context, const uint8_t* packed, int64_t count, NYBBLE_SCALES,
                           const NybbleTable4* table, void* out, NybbleDtype dtype) {
    return nybble::on_queue(context, dtype, [&](const nybble::Queue& queue, auto type) {
        nybble::dequantize_nibbles(queue, packed, count, NYBBLE_SCALES_OF_PARAMETERS,
                                   nybble::values_of(*table), static_cast<decltype(type)*>(out));
    });
}
