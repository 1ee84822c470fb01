// Quantizing on a GPU, for as much of a tensor as fills whole tiles.
//
// A work-group holds a tile in its registers while it measures the blocks, and fetches the next
// tile meanwhile. A value's code takes one lookup, by the upper half of its bits.
#pragma once

#include "math/codebook.h"
#include "sycl/blocks.h"

namespace nybble {

// A value above exactly `rank` thresholds is nearest to codes[rank].
template <int kSize> struct Ranks {
    float thresholds[kSize - 1];
    uint8_t codes[kSize];

    int rank_of(float value) const {
        int rank = 0;
#pragma nounroll
        for (int step = kSize / 2; step; step /= 2)
            rank += thresholds[rank + step - 1] < value ? step : 0;
        return rank;
    }
};

// A cell holds the floats that share their upper 16 bits, and the first also all smaller ones. Its
// entry has the lower bits of the last float before a threshold, the code after it, and the code
// before. A cell with several thresholds is crowded, and its values are searched for.
template <int kBinades> struct alignas(16) Cells {
    static constexpr int kFirst = (127 - kBinades) << 7, kEachSign = (kBinades << 7) + 2,
                         kCount = 2 * kEachSign;
    static constexpr uint32_t kCrowded = ~0u;

    uint32_t entries[kCount];

    // `value` must not be larger than 1, but for rounding. A NaN gets some entry.
    uint32_t entry_of(float value) const {
        const float size = sycl::fmax(sycl::fabs(value), bit_cast<float>(kFirst << 16));
        const int place =
            int(bit_cast<uint32_t>(size) >> 16) + int(bit_cast<uint32_t>(value) >> 31) * kEachSign;
        return (entries + place)[-kFirst];
    }

    // The code is in the low byte.
    static uint32_t code_of(float value, uint32_t entry) {
        return bit_cast<uint32_t>(value) << 16 > entry ? entry >> 8 : entry;
    }

    template <int kSize> static uint32_t entry_at(uint32_t index, const Ranks<kSize>& ranks) {
        const uint32_t is_negative = index / kEachSign, cell = index % kEachSign;
        const uint32_t sign = is_negative << 31, start = (kFirst + cell) << 16;
        const int first = ranks.rank_of(bit_cast<float>(sign | (cell ? start : 0)));
        const int last = ranks.rank_of(bit_cast<float>(sign | start | 0xffff));
        if (first == last) return 0xffff0000 | ranks.codes[first];
        if (!cell || std::abs(first - last) > 1) return kCrowded;
        // A tie goes to the lower value, which below zero has the larger magnitude.
        const uint32_t before =
            bit_cast<uint32_t>(ranks.thresholds[std::min(first, last)]) - is_negative;
        return before << 16 | ranks.codes[last] << 8 | ranks.codes[first];
    }
};

// Returns how many values it has quantized. fill(worker, ranks) must write a code's Ranks to local
// memory, with all of a work-group.
template <int kBits, class T, class Fill>
int64_t quantize_whole_tiles(const Queue& queue, const T* values, int64_t count, int blocksize,
                             uint8_t* codes, float* absmax, const Fill& fill) {
    constexpr int kItems = 256, kTile = 4096, kSteps = kTile / (kItems * kRun), kSize = 1 << kBits;
    // These reach below the smallest thresholds of FP4, and of the dynamic maps.
    using Table = Cells<kBits == 4 ? 10 : 24>;
    const int64_t tiles = count / kTile,
                  groups = std::min<int64_t>(tiles, Shape::kBusySubGroups * kLanes / kItems);
    if (!tiles || !is_aligned<kRun>(values) || !is_aligned<kRun>(codes)) return 0;

    struct Tables {
        Table cells;
        Ranks<kSize> ranks;
    }* const tables = std::get<0>(temporaries<Tables>({1}));
    launch(queue, ceil_div(Table::kCount, kGroupSize), [=](Worker worker) {
        auto& ranks = worker.local<Ranks<kSize>>();
        fill(worker, ranks);
        worker.barrier();
        const int index = int(worker.group_index()) * kGroupSize + worker.local_index();
        if (index < Table::kCount) tables->cells.entries[index] = Table::entry_at(index, ranks);
        if (index < kSize) tables->ranks.codes[index] = ranks.codes[index];
        if (index < kSize - 1) tables->ranks.thresholds[index] = ranks.thresholds[index];
    });

    const int block_shift = log2_of(blocksize);
    launch<kItems, kLanes, 1024>(queue, groups, [=](WorkerOf<kItems, kLanes> worker) {
        constexpr int kSpan = kSteps * kStep;  // of a sub-group
        struct Memory {
            Table cells;
            int32_t largest[2][kTile / kSpan];
        }& memory = worker.template local<Memory>();
        const int own = worker.local_sub_group() * kSpan + worker.lane() * kRun;
        decltype(load_words<kRun>(Whole{}, values, 0)) ahead[kSteps];
        const auto fetch = [&](int64_t tile) {
            unroll<kSteps>([&](int step) {
                ahead[step] = load_words<kRun>(Whole{}, values + tile * kTile + own, step * kStep);
            });
        };
        fetch(worker.group_index());
        for (int i = 4 * worker.local_index(); i < Table::kCount; i += 4 * kItems)
            Whole::store(memory.cells.entries, i, Whole::load<4>(tables->cells.entries, i));
        worker.barrier();

        int turn = 0;
#pragma nounroll
        for (int64_t tile = worker.group_index(); tile < tiles; tile += groups, turn ^= 1) {
            Run runs[kSteps];
            int32_t largest[kSteps];
            unroll<kSteps>([&](int step) {
                runs[step] = widen_words<T>(ahead[step]);
                largest[step] = largest_magnitude(runs[step]);
            });
            if (tile + groups < tiles) fetch(tile + groups);
            if (blocksize >= kSpan) {
                const auto of_lanes = [&](int32_t each) {
                    return sycl::reduce_over_group(worker.sub_group(), each, sycl::maximum<>());
                };
                static_assert(kSteps == 2);
                int32_t all = of_lanes(sycl::max(largest[0], largest[1]));
                if (worker.lane() == 0) memory.largest[turn][worker.local_sub_group()] = all;
                worker.barrier();
                const int spans = blocksize / kSpan, first = worker.local_sub_group() & -spans;
                all = of_lanes(memory.largest[turn][first + (worker.lane() & (spans - 1))]);
                largest[0] = largest[1] = all;
            } else {
                unroll<kSteps>([&](int step) {
                    largest[step] =
                        bit_cast<int32_t>(absmax_of_block(worker, largest[step], blocksize));
                });
            }

            unroll<kSteps>([&](int step) {
                const int64_t at = tile * kTile + own + step * kStep;
                if (((own + step * kStep) & (blocksize - 1)) == 0)
                    absmax[at >> block_shift] = bit_cast<float>(largest[step]);
                const Normalizer normalize(bit_cast<float>(largest[step]));
                // Each code is shifted in from the top. Of two nibbles, the even one is high.
                constexpr int kWords = kRun * kBits / 32, kSwap = kBits == 4;
                Pack<uint32_t, kWords> found{};
                const auto append = [](uint32_t& word, uint32_t code) {
                    word = word >> kBits | code << (32 - kBits);
                };
                uint32_t worst = 0;
                unroll<kRun>([&](int i) {
                    const float value = runs[step][i ^ kSwap] * normalize.reciprocal;
                    const uint32_t entry = memory.cells.entry_of(value);
                    append(found[i * kBits / 32], Table::code_of(value, entry));
                    worst = sycl::max(worst, entry);
                });
                if (worst == Table::kCrowded || largest[step] >= kInfinityBits ||
                    normalize.boost != 1) {
                    unroll<kWords>([&](int word) {
#pragma nounroll
                        for (int i = 32 / kBits * word; i < 32 / kBits * (word + 1); ++i) {
                            const float value = normalize(widen(values[at + (i ^ kSwap)]));
                            append(found[word], tables->ranks.codes[tables->ranks.rank_of(value)]);
                        }
                    });
                }
                Whole::store(reinterpret_cast<uint32_t*>(codes), at >> (kBits == 4 ? 3 : 2), found);
            });
        }
    });
    return tiles * kTile;
}

}  // namespace nybble
