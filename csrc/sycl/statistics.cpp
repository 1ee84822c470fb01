// Quantiles, by sorting chunks in local memory; and the 2-D histogram.
#include "math/codebook.h"
#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {
namespace {

constexpr int kChunk = 4096, kQuantiles = kCodeSize;
using Sorter = WorkerOf<kQuantiles, kLanes>;

void bitonic_sort(const Sorter& worker, Pack<int32_t, kChunk>& keys) {
#pragma nounroll
    for (int sorted = 2; sorted <= kChunk; sorted *= 2) {
#pragma nounroll
        for (int distance = sorted / 2; distance; distance /= 2) {
            for (int pair = worker.local_index(); pair < kChunk / 2; pair += kQuantiles) {
                const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
                const int32_t first = keys[low], second = keys[high];
                const bool swap = (first > second) == ((low & sorted) == 0);
                keys[low] = swap ? second : first;
                keys[high] = swap ? first : second;
            }
            worker.barrier();
        }
    }
}

void estimate_quantiles(const Queue& queue, Floats values, int64_t chunks, int length,
                        const int64_t* hosts_ranks, float* out) {
    const auto* ranks = static_cast<int64_t*>(allocate(kQuantiles * sizeof(int64_t), hosts_ranks));
    const int64_t groups = std::min<int64_t>(chunks, 512);
    float* sums = std::get<0>(temporaries<float>({groups * kQuantiles}));
    launch<kQuantiles>(queue, groups, [=](Sorter worker) {
        auto& keys = worker.local<Pack<int32_t, kChunk>>();
        const int item = worker.local_index(), rank = int(ranks[item]);
        float sum = 0;
        for (int64_t chunk = worker.group_index(); chunk < chunks; chunk += groups) {
            for (int i = item; i < kChunk; i += kQuantiles) {
                // NaN of either sign sorts last, with the padding.
                const float value = i < length ? values[chunk * length + i] : 0.0f;
                keys[i] = i < length && value == value ? ordered_bits(value) : INT32_MAX;
            }
            worker.barrier();
            bitonic_sort(worker, keys);
            sum += from_ordered_bits(keys[rank]);
            worker.barrier();
        }
        sums[worker.group_index() * kQuantiles + item] = sum;
    });
    for_each_index(queue, kQuantiles, [=](int64_t quantile) {
        float sum = 0;
        for (int64_t group = 0; group < groups; ++group) sum += sums[group * kQuantiles + quantile];
        out[quantile] = sum / float(chunks);
    });
}

}  // namespace
}  // namespace nybble

int nybble_estimate_quantiles(int64_t context, const void* values, NybbleDtype dtype,
                              int64_t chunks, int64_t length, const int64_t* ranks, float* out) {
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::estimate_quantiles(queue, {values, dtype}, chunks, int(length), ranks, out);
    });
}

int nybble_histogram_2d(int64_t context, const void* source, NybbleDtype dtype, int64_t count,
                        const int64_t* index1, const int64_t* index2, int64_t rows, int64_t columns,
                        float* out) {
    const nybble::Floats values{source, dtype};
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::clear(queue, out, rows * columns);
        nybble::for_each_index(queue, count, [=](int64_t at) {
            const int64_t row = index1[at], column = index2[at];
            if (0 <= row && row < rows && 0 <= column && column < columns)
                nybble::Atomic<float>(out[row * columns + column]).fetch_add(values[at]);
        });
    });
}
