// Optimizer steps. A sub-group decodes, updates and encodes a block of 256 values in its registers.
#include "sycl/optimizer_operands.h"

namespace nybble {
namespace {

constexpr int kRunsInBlock = kStateBlocksize / kStep;

// A GPU holds a block in registers, which takes an unrolled loop. A CPU has too few.
template <class Body> void for_each_run(const Body& body) {
    if constexpr (kRunsInBlock <= 2)
        unroll<kRunsInBlock>(body);
    else
        for (int run = 0; run < kRunsInBlock; ++run) body(run);
}

struct StepArguments {
    NybbleUpdate update;
    TensorTable table;
    const float* controls;
};

// A lane's run after its step. Past the tensor's end, all but `param` is 0.
struct AdvancedRun {
    Run old_param, param, grad, direction, slots[kSlots];
};

template <bool kQuantized> class Chunk {
public:
    Chunk(const Worker& worker, const StepArguments& arguments)
        : worker_(worker), arguments_(arguments), update_(arguments.update),
          tensor_(arguments.table.tensor_of(worker.global_sub_group())),
          entry_(arguments.table.entries[tensor_]), decode_(worker) {
        const auto control_at = [&](int row) { return control(row); };
        take_controls(update_, control_at);
        stream_ = first_counter(update_, entry_.rows[NYBBLE_STREAMS], control_at);
        begin_ = (worker.global_sub_group() - entry_.first_chunk) * kOptimizerChunk;
        end_ = std::min(begin_ + kOptimizerChunk, entry_.rows[NYBBLE_COUNTS]);
    }

    void step() const {
        if (update_.live && control(NYBBLE_SKIP) != 0) return;
#pragma nounroll
        for (int64_t block = begin_; block < end_; block += kStateBlocksize) {
            Run slots[kSlots][kRunsInBlock];
            int32_t maxima[kSlots] = {};
            for_each_run([&](int run) {
                const RunPlace place = place_of(block, run);
                const AdvancedRun advanced = advance_run(block, place);
                store_param(place, advanced.param);
                for_each_slot([&](int slot) {
                    if constexpr (kQuantized) {
                        slots[slot][run] = advanced.slots[slot];
                        maxima[slot] = largest_magnitude(advanced.slots[slot], maxima[slot]);
                    } else {
                        place.store(state<float>(slot), advanced.slots[slot]);
                    }
                });
            });
            if constexpr (kQuantized)
                for_each_slot(
                    [&](int slot) { store_codes(block, slot, slots[slot], maxima[slot]); });
        }
    }

    void measure(float* measures) const {
        float sums[NYBBLE_MEASURED_MAXIMA] = {};
        int32_t maxima[kSlots] = {};
#pragma nounroll
        for (int64_t start = begin_; start < end_; start += kStep) {
            const int64_t block = start & -kStateBlocksize;
            const AdvancedRun to = advance_run(block, place_of(block, int(start - block) / kStep));
            const auto add_squares = [&](int row, const Run& terms) {
                unroll<kRun>([&](int i) { sums[row] = sycl::fma(terms[i], terms[i], sums[row]); });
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
    float control(int row) const {
        const float* controls = arguments_.controls;
        return controls ? controls[row * arguments_.table.tensors + tensor_] : 1.0f;
    }

    bool is_packed() const { return update_.storage == NYBBLE_STATE_FOUR_BIT; }

    template <class T> T* state(int slot) const { return entry_.address<T>(NYBBLE_STATES + slot); }

    float& scale_of(int64_t block, int slot) const {
        const bool blockwise = update_.storage != NYBBLE_STATE_PER_TENSOR;
        return entry_.address<float>(NYBBLE_STATE_SCALES +
                                     slot)[blockwise ? block / kStateBlocksize : 0];
    }

    template <class Body> void for_each_slot(const Body& body) const {
        unroll<kSlots>([&](int slot) {
            if (has_slot(update_, slot)) body(slot);
        });
    }

    RunPlace place_of(int64_t block, int run) const {
        const bool whole = entry_.aligned && block + kStateBlocksize <= end_;
        return {block + run * kStep + worker_.lane() * kLaneStride, end_, whole};
    }

    AdvancedRun advance_run(int64_t block, const RunPlace& place) const {
        AdvancedRun run{};
        run.old_param = place.load(entry_, NYBBLE_PARAMS, update_.param_dtype);
        run.grad = place.load(entry_, NYBBLE_GRADS, update_.grad_dtype);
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
            unroll<kRun>([&](int i) {
                float slots[kSlots] = {run.slots[0][i], run.slots[1][i], run.slots[2][i]};
                const auto to = advance<rule()>(update_, run.old_param[i], run.grad[i], slots);
                run.param[i] = to.param, run.grad[i] = to.grad, run.direction[i] = to.direction;
                run.slots[0][i] = slots[0], run.slots[1][i] = slots[1], run.slots[2][i] = slots[2];
            });
        });
        if (!place.whole) {
            unroll<kRun>([&](int i) {
                if (!place.holds(i))
                    run.direction[i] = run.slots[0][i] = run.slots[1][i] = run.slots[2][i] = 0;
            });
        }
        return run;
    }

    void store_param(const RunPlace& place, Run values) const {
        if (update_.stochastic) {
            unroll<kRun>(
                [&](int i) { values[i] = round_at_random(values[i], place.hash(stream_, i)); });
        }
        place.store(entry_, NYBBLE_PARAMS, update_.param_dtype, values);
    }

    void store_codes(int64_t block, int slot, const Run (&values)[kRunsInBlock],
                     int32_t largest) const {
        float scale;
        const bool square = is_square(update_.rule, slot);
        if (update_.storage != NYBBLE_STATE_PER_TENSOR) {
            // Every lane has used the old scale by the time that it gives its maximum.
            scale = nibble_scale(absmax_of_block(worker_, largest, kStateBlocksize),
                                 is_packed() && square);
            if (worker_.lane() == 0) scale_of(block, slot) = scale;
        } else {
            scale = control(NYBBLE_NEW_MAXIMA + slot);
        }
        const float reciprocal = reciprocal_of(scale);
        for_each_run([&](int run) {
            const RunPlace place = place_of(block, run);
            if (!is_packed())
                return place.store(state<uint8_t>(slot),
                                   encode_state(values[run], update_.rule, slot, reciprocal));
            Codes<8> codes;
            unroll<kRun>([&](int i) {
                const float value = values[run][i] * reciprocal;
                const uint32_t draw = place.hash(stream_, i) * slot_mixer(slot);
                codes[i] =
                    square ? nibble_code<true>(value, draw) : nibble_code<false>(value, draw);
            });
            store_nibbles(worker_, place, state<uint8_t>(slot), codes);
        });
    }

    const Worker& worker_;
    const StepArguments& arguments_;
    NybbleUpdate update_;
    const int64_t tensor_;
    const TensorEntry entry_;
    const StateDecoder decode_;
    int64_t begin_, end_;
    uint32_t stream_;
};

// Calls body(chunk, its number) in a sub-group for each.
template <class Body>
void for_each_chunk(sycl::queue& queue, const StepArguments& arguments, const Body& body) {
    check_handled(arguments.update);
    const auto launch_for = [&](auto quantized) {
        launch_sub_groups<512>(queue, arguments.table.chunks, [=](Worker worker) {
            if (worker.global_sub_group() >= arguments.table.chunks) return;
            body(Chunk<decltype(quantized)::value>(worker, arguments), worker.global_sub_group());
        });
    };
    if (arguments.update.storage == NYBBLE_STATE_FLOAT)
        launch_for(std::false_type{});
    else
        launch_for(std::true_type{});
}

// A work-group gathers one measure of one tensor from its chunks, in a fixed order.
void gather_measures(sycl::queue& queue, const TensorTable& table, const float* parts, float* out) {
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
    return nybble::on_queue(context, [&](sycl::queue& queue) {
        nybble::for_each_chunk(queue, {*update, {table, tensors}, controls},
                               [](const auto& chunk, int64_t) { chunk.step(); });
    });
}

int nybble_optimizer_measure(int64_t context, const NybbleUpdate* update, const int64_t* table,
                             int64_t tensors, const float* controls, float* out) {
    using namespace nybble;
    return on_queue(context, [&](sycl::queue& queue) {
        const StepArguments arguments{*update, {table, tensors}, controls};
        float* parts = std::get<0>(temporaries<float>({arguments.table.chunks * NYBBLE_MEASURES}));
        for_each_chunk(queue, arguments, [=](const auto& chunk, int64_t number) {
            chunk.measure(parts + number * NYBBLE_MEASURES);
        });
        gather_measures(queue, arguments.table, parts, out);
    });
}
