// The usual AdamW8bit on a GPU. Unlike the general kernel it knows its dtypes and has no branches
// to pass, so it can fetch a run while it updates the one before.
#pragma once

#include "sycl/optimizer_operands.h"

namespace nybble {

constexpr int32_t kAdamSlots = 0b11;

#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
// These are off by two units in the last place at most. SYCL's `native` functions promise nothing.
struct QuickRoots {
    static float sqrt(float square) { return __nvvm_sqrt_approx_ftz_f(square); }
    static float divide(float dividend, float divisor) {
        return __nvvm_div_approx_ftz_f(dividend, divisor);
    }
};
#else
using QuickRoots = ExactRoots;
#endif

template <class T> void step_adam8bit(const Queue& queue, const StepArguments& arguments) {
    // A block is one run of each of 32 lanes. Fewer lanes lack the registers for their share, so
    // its new state waits in local memory for its scale.
    constexpr int kEach = kLanes / 4, kSweep = kEach * kLanes, kRuns = kStateBlocksize / kSweep;
    using Floats = Pack<float, kEach>;
    using Words = Pack<uint32_t, kEach * sizeof(T) / 4>;
    struct Stored {
        Words param, grad;
        Pack<uint32_t, kEach / 4> codes[2];
        float scales[2];
    };
    struct Memory {
        Floats held[kRuns > 1 ? kGroupSize : 1][kRuns][2];
        float entries[2][256];
    };
    launch_sub_groups<640>(queue, arguments.table.chunks, [=](Worker worker) {
        Memory& memory = worker.local<Memory>();
        const StateDecoder decoder(worker);
        for (int code = worker.local_index(); code < 256; code += kGroupSize) {
            memory.entries[0][code] = decoder.entry<true>(code);
            memory.entries[1][code] = decoder.entry<false>(code);
        }
        worker.barrier();
        if (worker.global_sub_group() >= arguments.table.chunks) return;

        NybbleUpdate update = arguments.update;
        update.slots = kAdamSlots, update.storage = NYBBLE_STATE_BLOCKWISE,
        update.skip_zeros = false;
        const ChunkPlace chunk(arguments, worker.global_sub_group(), update);
        if (chunk.is_skipped) return;
        const int count = int(chunk.end - chunk.begin), own = worker.lane() * kEach;
        const auto from_begin = [&](auto type, int row, int divisor = 1) {
            return chunk.entry.address<decltype(type)>(row) + uint64_t(chunk.begin) / divisor;
        };
        T *const params = from_begin(T{}, NYBBLE_PARAMS), *const grads =
                                                              from_begin(T{}, NYBBLE_GRADS);
        uint8_t* codes[2];
        float* scales[2];
        unroll<2>([&](int slot) {
            codes[slot] = from_begin(uint8_t{}, NYBBLE_STATES + slot);
            scales[slot] = from_begin(0.0f, NYBBLE_STATE_SCALES + slot, kStateBlocksize);
        });

        with_access(chunk.entry.aligned && count % kStateBlocksize == 0, [&](auto access) {
            const auto fetch = [&](int start) {
                Stored stored{load_words<kEach>(access, params, start + own, count),
                              load_words<kEach>(access, grads, start + own, count)};
                unroll<2>([&](int slot) {
                    stored.codes[slot] = load_words<kEach>(access, codes[slot], start + own, count);
                    stored.scales[slot] = scales[slot][unsigned(start) / kStateBlocksize];
                });
                return stored;
            };
            Stored ahead = fetch(0);
#pragma nounroll
            for (int block = 0; block < count; block += kStateBlocksize) {
                Floats in_registers[kRuns][2];
                auto& held = kRuns > 1 ? memory.held[worker.local_index()] : in_registers;
                int32_t largest[2] = {};
#pragma nounroll
                for (int run = 0; run < kRuns; ++run) {
                    const int start = block + run * kSweep, at = start + own;
                    const Stored now = ahead;
                    if (start + kSweep < count) ahead = fetch(start + kSweep);
                    Floats param = widen_words<T>(now.param), advanced[2];
                    const Floats grad = widen_words<T>(now.grad);
                    unroll<kEach>([&](int i) {
                        float slots[kSlots] = {};
                        unroll<2>([&](int slot) {
                            const int code = now.codes[slot][i / 4] >> i % 4 * 8 & 255;
                            slots[slot] = memory.entries[slot][code] * now.scales[slot];
                        });
                        param[i] =
                            advance<NYBBLE_ADAM, QuickRoots>(update, param[i], grad[i], slots)
                                .param;
                        unroll<2>([&](int slot) {
                            advanced[slot][i] = access.holds(at + i, count) ? slots[slot] : 0;
                        });
                    });
                    if (std::is_same_v<T, BFloat16> && update.stochastic) {
                        const uint32_t counter = chunk.stream + uint32_t(chunk.begin) + at;
                        unroll<kEach>([&](int i) {
                            param[i] = round_at_random(param[i], hash_of(counter + i));
                        });
                    }
                    access.store(params, at, narrow<T>(param), count);
                    unroll<2>([&](int slot) {
                        held[run][slot] = advanced[slot];
                        largest[slot] = largest_magnitude(advanced[slot], largest[slot]);
                    });
                }
                unroll<2>([&](int slot) {
                    const float scale = stored_scale(bit_cast<float>(sycl::reduce_over_group(
                        worker.sub_group(), largest[slot], sycl::maximum<>())));
                    if (worker.lane() == 0) scales[slot][unsigned(block) / kStateBlocksize] = scale;
                    const float reciprocal = reciprocal_of(scale);
#pragma nounroll
                    for (int run = 0; run < kRuns; ++run) {
                        access.store(codes[slot], block + run * kSweep + own,
                                     encode_state(held[run][slot], NYBBLE_ADAM, slot, reciprocal),
                                     count);
                    }
                });
            }
        });
    });
}

// Returns false if the step is of another kind.
template <class Target = Shape>
bool try_adam8bit(const Queue& queue, const StepArguments& arguments) {
    if constexpr (!Target::kLanesAreWords) {
        const NybbleUpdate& update = arguments.update;
        if (update.rule == NYBBLE_ADAM && update.slots == kAdamSlots && !update.skip_zeros &&
            update.storage == NYBBLE_STATE_BLOCKWISE && update.param_dtype == update.grad_dtype) {
            with_dtype(update.param_dtype,
                       [&](auto type) { step_adam8bit<decltype(type)>(queue, arguments); });
            return true;
        }
    }
    return false;
}

}  // namespace nybble
