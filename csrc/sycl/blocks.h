// What 4 and 8 bits share: a sub-group walks a stretch of whole blocks, a run of values a lane.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {

constexpr int kMinBlocksize = 32;

using Run = Pack<float, kRun>;
template <int kBits> using Codes = Pack<uint8_t, kRun * kBits / 8>;

inline int64_t stretch_for(int64_t blocksize) {
    return std::max<int64_t>(blocksize, Shape::kStretch);
}

// A value in the same block as the lane's kValues, where the sub-group's begin at `start`. If all
// lanes share a block they get the same one, which on a CPU saves a gather.
template <int kValues> int64_t within_block(int64_t start, int lane) {
    return kValues * kLanes <= kMinBlocksize ? start : start + lane * kValues;
}

// The scales of the values at place(0) to place(N - 1). With one branch for all, their loads
// overlap.
template <int N, class Place> Pack<float, N> scales_at(const Scales& scales, const Place& place) {
    Pack<float, N> found;
    if (scales.nested()) {
        unroll<N>([&](int i) { found[i] = scales.decoded(place(i) >> scales.block_shift); });
    } else {
        unroll<N>([&](int i) { found[i] = scales.plain(place(i) >> scales.block_shift); });
    }
    return found;
}

template <int N> int32_t largest_magnitude(const Pack<float, N>& values, int32_t largest = 0) {
    // Doubling drops the sign. Unlike a mask, it leaves a GPU's logic units free.
    uint32_t doubled = 2 * uint32_t(largest);
    unroll<N>([&](int i) { doubled = sycl::max(doubled, 2 * bit_cast<uint32_t>(values[i])); });
    return int32_t(doubled / 2);
}

// The absmax of a block, from what each of the lanes that share it has found.
template <class Worker>
float absmax_of_block(const Worker& worker, int32_t largest, int64_t blocksize) {
    if constexpr (kStep <= kMinBlocksize) {
        largest = sycl::reduce_over_group(worker.sub_group(), largest, sycl::maximum<>());
    } else {
#pragma unroll
        for (int distance = 1; distance < kLanes; distance *= 2) {
            if (distance * kRun >= blocksize) break;
            largest = sycl::max(largest,
                                sycl::permute_group_by_xor(worker.sub_group(), largest, distance));
        }
    }
    return bit_cast<float>(largest);
}

// Writes each block's absmax, and the Codes that encode(scaled run, index of its first value)
// returns. A partial last block is padded with zeros.
//
// A block of several steps is visited twice: to measure it, and from the cache to encode it. Each
// visit fetches the values of the next.
template <int kBits, class T, class Encode>
void quantize_stretch(const Worker& worker, const T* values, int64_t count, int block_shift,
                      uint8_t* codes, float* absmax, const Encode& encode) {
    const int blocksize = 1 << block_shift, span = std::max(blocksize, kStep);
    const int steps = span / kStep, visits = steps == 1 ? 1 : 2 * steps;
    const int64_t stretch = stretch_for(blocksize), first = worker.global_sub_group() * stretch;
    const int64_t end = std::min(first + stretch, count);
    const bool aligned = is_aligned<kRun>(values) && is_aligned<sizeof(Codes<kBits>)>(codes);
    with_access(aligned && first + stretch <= count, [&](auto access) {
        const auto fetch = [&](int64_t start) {
            return load_words<kRun>(access, values, start + worker.lane() * kRun, count);
        };
        auto ahead = fetch(first);
        int32_t largest = 0;
        Normalizer normalize(0);
        int64_t start = first;
#pragma nounroll
        for (int next = 0; start < end;) {
            const int visit = next;
            const int64_t span_start = start, at = start + (visit & (steps - 1)) * kStep;
            Run run = widen_words<T>(ahead);
            if (++next == visits) next = 0, start += span;
            if (start < end) ahead = fetch(start + (next & (steps - 1)) * kStep);

            if (visit < steps) largest = largest_magnitude(run, largest);
            if (visit == steps - 1) {
                const float scale = absmax_of_block(worker, largest, blocksize);
                const int64_t place = within_block<kRun>(span_start, worker.lane());
                if ((worker.lane() * kRun & (blocksize - 1)) == 0 && access.holds(place, count))
                    absmax[place >> block_shift] = scale;
                normalize = Normalizer(scale), largest = 0;
            }
            if (visit < visits - steps) continue;
            unroll<kRun>([&](int i) { run[i] = normalize(run[i]); });
            access.store(codes, at / (8 / kBits) + worker.lane() * int{sizeof(Codes<kBits>)},
                         encode(run, at + worker.lane() * kRun), ceil_div(count, 8 / kBits));
        }
    });
}

// Writes decode(Codes) times the scale of their block.
template <int kBits, class T, class Decode>
void dequantize_stretch(const Worker& worker, const uint8_t* codes, int64_t count,
                        const Scales& scales, T* out, const Decode& decode) {
    constexpr int kBytes = sizeof(Codes<kBits>);
    const int64_t first = worker.global_sub_group() * Shape::kStretch,
                  end = first + Shape::kStretch;
    const bool aligned = is_aligned<kRun>(out) && is_aligned<kBytes>(codes);
    with_access(aligned && end <= count, [&](auto access) {
        // The loads of several steps are in flight together.
        constexpr int kSteps = std::is_same_v<decltype(access), Whole> ? 4 : 1;
        for (int64_t start = first; start < std::min(end, count); start += kSteps * kStep) {
            Codes<kBits> loaded[kSteps];
            unroll<kSteps>([&](int step) {
                const int64_t at = start / (8 / kBits) + (step * kLanes + worker.lane()) * kBytes;
                loaded[step] = access.template load<kBytes>(codes, at, ceil_div(count, 8 / kBits));
            });
            const auto scale = scales_at<kSteps>(scales, [&](int step) {
                const int64_t place = within_block<kRun>(start + step * kStep, worker.lane());
                return access.holds(place, count) ? place : 0;
            });
            unroll<kSteps>([&](int step) {
                Run values = decode(loaded[step]);
                unroll<kRun>([&](int i) { values[i] *= scale[step]; });
                access.store(out, start + step * kStep + worker.lane() * kRun, narrow<T>(values),
                             count);
            });
        }
    });
}

}  // namespace nybble
