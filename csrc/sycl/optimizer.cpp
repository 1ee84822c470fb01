// Optimizer steps. A sub-group decodes, updates and encodes a block of 256 values at a time.
#include "sycl/adam8bit.h"
#include "sycl/optimizer_operands.h"

namespace nybble {
namespace {

constexpr int kRunsInBlock = kStateBlocksize / kSweep;

// A loop, and not unrolled: the general kernel has every rule and codec in its body.
template <class Body> void for_each_run(const Body& body) {
#pragma nounroll
    for (int run = 0; run < kRunsInBlock; ++run) body(run);
}

// A lane's run after its step. Past the tensor's end, all but `param` is 0.
struct AdvancedRun {
    Values old_param, param, grad, direction, slots[kSlots];
};

template <bool kQuantized> class Chunk {
public:
    // A block's new state waits here for its scale. A GPU's registers cannot be indexed by a loop,
    // so there it is in local memory, of which each lane reads only what it has written.
    static constexpr bool kHoldsLocally = kQuantized && !Shape::kLanesAreWords;
    struct alignas(sizeof(Values)) Held {
        Values runs[kSlots][kRunsInBlock][kHoldsLocally ? kGroupSize : 1];
    };

    Chunk(const Worker& worker, const StepArguments& arguments)
        : worker_(worker), update_(arguments.update),
          chunk_(arguments, worker.global_sub_group(), update_), decode_(worker) {
        if constexpr (!kQuantized) update_.storage = NYBBLE_STATE_FLOAT;  // which drops branches
    }

    void step(Held& held) const {
        if (chunk_.is_skipped) return;
        const int holder = kHoldsLocally ? worker_.local_index() : 0;
#pragma nounroll
        for (int64_t block = chunk_.begin; block < chunk_.end; block += kStateBlocksize) {
            int32_t maxima[kSlots] = {};
            for_each_run([&](int run) {
                const RunPlace place = place_of(block, run);
                const AdvancedRun advanced = advance_run(block, place);
                store_param(place, advanced.param);
                for_each_slot([&](int slot) {
                    if constexpr (kQuantized) {
                        held.runs[slot][run][holder] = advanced.slots[slot];
                        maxima[slot] = largest_magnitude(advanced.slots[slot], maxima[slot]);
                    } else {
                        place.store(state<float>(slot), advanced.slots[slot]);
                    }
                });
            });
            if constexpr (kQuantized) {
                for_each_slot([&](int slot) {
                    store_codes(block, slot, maxima[slot],
                                [&](int run) { return held.runs[slot][run][holder]; });
                });
            }
        }
    }

    void measure(float* measures) const {
        float sums[NYBBLE_MEASURED_MAXIMA] = {};
        int32_t maxima[kSlots] = {};
#pragma nounroll
        for (int64_t start = chunk_.begin; start < chunk_.end; start += kSweep) {
            const int64_t block = start & -kStateBlocksize;
            const AdvancedRun to = advance_run(block, place_of(block, int(start - block) / kSweep));
            const auto add_squares = [&](int row, const Values& terms) {
                unroll<kValues>(
                    [&](int i) { sums[row] = sycl::fma(terms[i], terms[i], sums[row]); });
            };
            add_squares(NYBBLE_GRADIENT_SQUARES, to.grad);
            add_squares(NYBBLE_PARAM_SQUARES, to.old_param);
            add_squares(NYBBLE_DIRECTION_SQUARES, to.direction);
            for_each_slot(
                [&](int slot) { maxima[slot] = largest_magnitude(to.slots[slot], maxima[slot]); });
        }
        static_assert(NYBBLE_MEASURED_MAXIMA == kSlots);
        unroll<kSlots>([&](int row) {
            const float sum = worker_.sum_of_lanes(sums[row]);
            const float largest = absmax_of_block(worker_, maxima[row], kStateBlocksize);
            if (worker_.lane() == 0) measures[row] = sum, measures[kSlots + row] = largest;
        });
    }

private:
    bool is_packed() const { return update_.storage == NYBBLE_STATE_FOUR_BIT; }

    template <class T> T* state(int slot) const {
        return chunk_.entry.address<T>(NYBBLE_STATES + slot);
    }

    float& scale_of(int64_t block, int slot) const {
        const bool blockwise = update_.storage != NYBBLE_STATE_PER_TENSOR;
        return chunk_.entry.address<float>(NYBBLE_STATE_SCALES +
                                           slot)[blockwise ? block / kStateBlocksize : 0];
    }

    template <class Body> void for_each_slot(const Body& body) const {
        unroll<kSlots>([&](int slot) {
            if (has_slot(update_, slot)) body(slot);
        });
    }

    RunPlace place_of(int64_t block, int run) const {
        const bool whole = chunk_.entry.aligned && block + kStateBlocksize <= chunk_.end;
        const int offset = run * kSweep + worker_.lane() * kLaneStride;
        return {block + offset, int(chunk_.end - block) - offset, whole};
    }

    AdvancedRun advance_run(int64_t block, const RunPlace& place) const {
        AdvancedRun run{};
        run.old_param = place.load(chunk_.entry, NYBBLE_PARAMS, update_.param_dtype);
        run.grad = place.load(chunk_.entry, NYBBLE_GRADS, update_.grad_dtype);
        for_each_slot([&](int slot) {
            if constexpr (!kQuantized)
                run.slots[slot] = place.load(state<float>(slot));
            else if (is_packed())
                run.slots[slot] =
                    load_nibbles(place, state<uint8_t>(slot), is_square(update_.rule, slot),
                                 scale_of(block, slot));
            else
                run.slots[slot] = decode_(place.load(state<uint8_t>(slot)),
                                          is_signed(update_.rule, slot), scale_of(block, slot));
        });
        with_rule(update_.rule, [&](auto rule) {
            unroll<kValues>([&](int i) {
                float slots[kSlots] = {run.slots[0][i], run.slots[1][i], run.slots[2][i]};
                const auto to = advance<rule()>(update_, run.old_param[i], run.grad[i], slots);
                run.param[i] = to.param, run.grad[i] = to.grad, run.direction[i] = to.direction;
                run.slots[0][i] = slots[0], run.slots[1][i] = slots[1], run.slots[2][i] = slots[2];
            });
        });
        if (!place.whole) {
            unroll<kValues>([&](int i) {
                if (!place.holds(i))
                    run.direction[i] = run.slots[0][i] = run.slots[1][i] = run.slots[2][i] = 0;
            });
        }
        return run;
    }

    void store_param(const RunPlace& place, Values values) const {
        if (update_.stochastic) {
            unroll<kValues>([&](int i) {
                values[i] = round_at_random(values[i], place.hash(chunk_.stream, i));
            });
        }
        place.store(chunk_.entry, NYBBLE_PARAMS, update_.param_dtype, values);
    }

    template <class ValuesOf>
    void store_codes(int64_t block, int slot, int32_t largest, const ValuesOf& values_of) const {
        float scale;
        const bool square = is_square(update_.rule, slot);
        if (update_.storage != NYBBLE_STATE_PER_TENSOR) {
            // Every lane has used the old scale by the time that it gives its maximum.
            scale = nibble_scale(absmax_of_block(worker_, largest, kStateBlocksize),
                                 is_packed() && square);
            if (worker_.lane() == 0) scale_of(block, slot) = scale;
        } else {
            scale = chunk_.control(NYBBLE_NEW_MAXIMA + slot);
        }
        const float reciprocal = reciprocal_of(scale);
        for_each_run([&](int run) {
            const RunPlace place = place_of(block, run);
            const Values values = values_of(run);
            if (!is_packed())
                return place.store(state<uint8_t>(slot),
                                   encode_state(values, update_.rule, slot, reciprocal));
            Bytes codes;
            unroll<kValues>([&](int i) {
                const float value = values[i] * reciprocal;
                const uint32_t draw = place.hash(chunk_.stream, i) * slot_mixer(slot);
                codes[i] =
                    square ? nibble_code<true>(value, draw) : nibble_code<false>(value, draw);
            });
            store_nibbles(worker_, place, state<uint8_t>(slot), codes);
        });
    }

    const Worker& worker_;
    NybbleUpdate update_;
    const ChunkPlace chunk_;
    const StateDecoder decode_;
};

// In both kernels a sub-group takes a chunk.
template <bool kQuantized> void step_chunks(const Queue& queue, const StepArguments& arguments) {
    using Held = typename Chunk<kQuantized>::Held;
    launch_sub_groups<384>(queue, arguments.table.chunks, [=](Worker worker) {
        Held own, *held = &own;
        if constexpr (Chunk<kQuantized>::kHoldsLocally) held = &worker.local<Held>();
        if (worker.global_sub_group() < arguments.table.chunks)
            Chunk<kQuantized>(worker, arguments).step(*held);
    });
}

template <bool kQuantized>
void measure_chunks(const Queue& queue, const StepArguments& arguments, float* parts) {
    launch_sub_groups<512>(queue, arguments.table.chunks, [=](Worker worker) {
        const int64_t chunk = worker.global_sub_group();
        if (chunk < arguments.table.chunks)
            Chunk<kQuantized>(worker, arguments).measure(parts + chunk * NYBBLE_MEASURES);
    });
}

// A work-group gathers one measure of one tensor from its chunks, in a fixed order.
void gather_measures(const Queue& queue, const TensorTable& table, const float* parts, float* out) {
    launch(queue, NYBBLE_MEASURES * table.tensors, [=](Worker worker) {
        const int64_t row = worker.group_index() / table.tensors;
        const TensorEntry& entry = table.entries[worker.group_index() % table.tensors];
        float sum = 0;
        int32_t largest = 0;
        for (int64_t chunk = entry.first_chunk + worker.local_index(); chunk < entry.end_chunk;
             chunk += kGroupSize) {
            sum += parts[chunk * NYBBLE_MEASURES + row];
            largest = sycl::max(largest, magnitude_bits(parts[chunk * NYBBLE_MEASURES + row]));
        }
        const float result = row < NYBBLE_MEASURED_MAXIMA
                                 ? sycl::reduce_over_group(worker.team(), sum, sycl::plus<>())
                                 : bit_cast<float>(sycl::reduce_over_group(worker.team(), largest,
                                                                           sycl::maximum<>()));
        if (worker.local_index() == 0) out[worker.group_index()] = result;
    });
}

}  // namespace
}  // namespace nybble

int nybble_optimizer_step(int64_t context, const NybbleUpdate* update, const int64_t* table,
                          int64_t tensors, const float* controls) {
    using namespace nybble;
    return on_queue(context, [&](const Queue& queue) {
        check_handled(*update);
        const StepArguments arguments{*update, {table, tensors}, controls};
        if (update->storage == NYBBLE_STATE_FLOAT) return step_chunks<false>(queue, arguments);
        if (!try_adam8bit(queue, arguments)) step_chunks<true>(queue, arguments);
    });
}

int nybble_optimizer_measure(int64_t context, const NybbleUpdate* update, const int64_t* table,
                             int64_t tensors, const float* controls, float* out) {
    using namespace nybble;
    return on_queue(context, [&](const Queue& queue) {
        check_handled(*update);
        const StepArguments arguments{*update, {table, tensors}, controls};
        float* parts = std::get<0>(temporaries<float>({arguments.table.chunks * NYBBLE_MEASURES}));
        if (update->storage == NYBBLE_STATE_FLOAT)
            measure_chunks<false>(queue, arguments, parts);
        else
            measure_chunks<true>(queue, arguments, parts);
        gather_measures(queue, arguments.table, parts, out);
    });
}
