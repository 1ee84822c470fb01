// Optimizer steps. A block of 256 values is decoded, updated and encoded while it is in the cache.
#include <array>

#include "cpu/blocks.h"
#include "cpu/state_codes.h"

namespace nybble {
namespace {

constexpr int kBlock = kStateBlocksize;
// Threads share out chunks. Sums are taken by chunk, so the number of threads does not show.
constexpr int64_t kChunk = 32 * kBlock;
constexpr int kPrefetchDistance = 2 * kBlock;
// Sixteen registers cannot hold the constants of both decoding and the update.
constexpr bool kDecodesFirst = kRegisters < 32;

using Measures = std::array<float, NYBBLE_MEASURES>;
struct alignas(64) Buffer {
    float values[kBlock];
};

struct Scratch {
    Buffer floats[2 + kSlots];
    uint8_t codes[kSlots][kBlock];
    Unsigned hashes[kBlock / kLanes];
};

// A tensor of any float type. Whole blocks of float32 are used where they lie.
struct Floats {
    char* data;
    NybbleDtype dtype;

    char* at(int64_t index) const { return data + index * (dtype == NYBBLE_FLOAT32 ? 4 : 2); }

    float* place_for(int64_t first, int count, Buffer& buffer) const {
        const bool is_direct = dtype == NYBBLE_FLOAT32 && count == kBlock;
        return is_direct ? reinterpret_cast<float*>(at(first)) : buffer.values;
    }

    float* read(int64_t first, int count, Buffer& buffer) const {
        float* values = place_for(first, count, buffer);
        if (values != buffer.values) return values;
        with_dtype(dtype, [&](auto type) {
            to_floats(reinterpret_cast<decltype(type)*>(at(first)), count, values);
        });
        std::fill(values + count, values + kBlock, 0.0f);
        return values;
    }

    void write(int64_t first, int count, const float* values) const {
        if (values == reinterpret_cast<float*>(at(first))) return;
        with_dtype(dtype, [&](auto type) {
            using T = decltype(type);
            T* out = reinterpret_cast<T*>(at(first));
            int i = 0;
            for (; i + kLanes <= count; i += kLanes) store(out + i, load(values + i));
            for (; i < count; ++i) out[i] = from_float<T>(values[i]);
        });
    }
};

// One slot of a tensor's state.
struct State {
    char* data;
    float* scales;
    float new_maximum;

    Floats floats() const { return {data, NYBBLE_FLOAT32}; }
    uint8_t* codes_at(int64_t index) const { return reinterpret_cast<uint8_t*>(data) + index; }
};

// One column of the table and of the controls.
struct Operands {
    NybbleUpdate update;
    int64_t count;
    uint32_t stream;
    bool is_skipped;
    Floats param, grad;
    State states[kSlots];

    Operands(const NybbleUpdate& shared, const int64_t* table, int64_t tensors,
             const float* controls, int64_t tensor)
        : update(shared) {
        const auto entry = [&](int row) { return table[row * tensors + tensor]; };
        const auto address = [&](int row) { return reinterpret_cast<char*>(entry(row)); };
        const auto control = [&](int row) {
            return controls ? controls[row * tensors + tensor] : 1.0f;
        };
        take_controls(update, control);
        is_skipped = update.live && control(NYBBLE_SKIP) != 0;
        count = entry(NYBBLE_COUNTS);
        stream = first_counter(update, entry(NYBBLE_STREAMS), control);
        param = {address(NYBBLE_PARAMS), update.param_dtype};
        grad = {address(NYBBLE_GRADS), update.grad_dtype};
        for (int slot = 0; slot < kSlots; ++slot) {
            states[slot] = {address(NYBBLE_STATES + slot),
                            reinterpret_cast<float*>(address(NYBBLE_STATE_SCALES + slot)),
                            control(NYBBLE_NEW_MAXIMA + slot)};
        }
    }
};

void draw(uint32_t first_counter, Unsigned* hashes) {
    const Unsigned counters = Unsigned(lane_numbers()) + first_counter;
    for (int i = 0; i < kBlock; i += kLanes) hashes[i / kLanes] = hash_of(counters + uint32_t(i));
}

void round_block(float* values, const Unsigned* hashes) {
    for (int i = 0; i < kBlock; i += kLanes)
        store(values + i, round_at_random(load(values + i), hashes[i / kLanes]));
}

// Calls body(std::integral_constant<int, slot>{}) for each slot that the rule may have.
template <NybbleRule kRule, int kSlot = 0, class Body>
NYBBLE_INLINE void for_slots(const Body& body) {
    body(std::integral_constant<int, kSlot>{});
    if constexpr (kSlot + 1 < max_slots(kRule)) for_slots<kRule, kSlot + 1>(body);
}

// One block of a tensor. A partial one is copied and padded.
template <NybbleRule kRule, bool kQuantized> class Block {
public:
    NYBBLE_INLINE Block(const Operands& tensor, int64_t first, Scratch& scratch)
        : tensor_(tensor), first_(first),
          count_(int(std::min<int64_t>(kBlock, tensor.count - first))), buffers_(scratch.floats),
          padded_(scratch.codes), hashes_(scratch.hashes) {
        param_ = tensor.param.read(first, count_, buffers_[0]);
        grad_ = tensor.grad.read(first, count_, buffers_[1]);
        for_slots<kRule>([&](auto slot) {
            if (!has_slot(tensor.update, slot)) return;
            const State& state = tensor.states[slot];
            if constexpr (!kQuantized) {
                values_[slot] = state.floats().read(first, count_, buffers_[2 + slot]);
                return;
            }
            values_[slot] = buffers_[2 + slot].values;
            scales_[slot] = state.scales[is_blockwise() ? first / kBlock : 0];
            codes_[slot] = count_ < kBlock ? padded_[slot] : state.codes_at(bytes_for(first));
            if (count_ == kBlock) return;
            std::fill_n(padded_[slot], kBlock, is_packed() ? 0 : zero_code(is_signed(kRule, slot)));
            std::copy_n(state.codes_at(bytes_for(first)), bytes_for(count_), padded_[slot]);
        });
    }

    // Calls use(index, old parameter, what `advance` gives, new slots) for each vector, and raises
    // `maxima` to the new slots' magnitudes.
    template <bool kPlain = false, class Use>
    NYBBLE_INLINE void advance_all(Int (&maxima)[kSlots], const Use& use) {
        // A copy, which no store can alias.
        const NybbleUpdate update = kPlain ? without_special_cases(tensor_.update) : tensor_.update;
        // Memory would idle while the codes are worked on, so later blocks are asked for now.
        const int64_t ahead = std::min(first_ + kPrefetchDistance, tensor_.count - count_);
        const Floats params = tensor_.param, grads = tensor_.grad;
        const bool is_decoded = !kQuantized || kDecodesFirst || is_packed();
        for_slots<kRule>([&](auto slot) {
            if (!kQuantized || !has_slot(update, slot)) return;
            if (is_packed())
                decode_nibbles<is_square(kRule, slot)>(codes_[slot], scales_[slot], values_[slot]);
            else if (kDecodesFirst)
                decode_block<is_signed(kRule, slot)>(codes_[slot], scales_[slot], values_[slot]);
        });
        for (int i = 0; i < (kPlain ? kBlock : count_); i += kLanes) {
            __builtin_prefetch(params.at(ahead + i));
            __builtin_prefetch(grads.at(ahead + i));
            Float slots[kSlots] = {};
            for_slots<kRule>([&](auto slot) {
                if (!has_slot(update, slot)) return;
                if (!is_decoded)
                    slots[slot] =
                        decode_state<is_signed(kRule, slot)>(codes_[slot] + i) * scales_[slot];
                else
                    slots[slot] = load(values_[slot] + i);
            });
            const Float old = load(param_ + i);
            Advanced<Float> advanced = advance<kRule>(update, old, load(grad_ + i), slots);
            if (!kPlain && i + kLanes > count_) {  // with an eps of 0, the padding has become NaN
                const Int is_inside = lane_numbers() < count_ - i;
                advanced.direction = is_inside ? advanced.direction : Float{};
                for_slots<kRule>(
                    [&](auto slot) { slots[slot] = is_inside ? slots[slot] : Float{}; });
            }
            for_slots<kRule>([&](auto slot) {
                if (has_slot(update, slot))
                    maxima[slot] = max(maxima[slot], magnitude_bits(slots[slot]));
            });
            use(i, update, old, advanced, slots);
        }
    }

    NYBBLE_INLINE void step() {
        Int maxima[kSlots] = {};
        const auto keep = [&](int i, const NybbleUpdate& update, Float,
                              const Advanced<Float>& advanced, const Float* slots) {
            store(param_ + i, advanced.param);
            for_slots<kRule>([&](auto slot) {
                if (has_slot(update, slot)) store(values_[slot] + i, slots[slot]);
            });
        };
        if (is_plain())
            advance_all<true>(maxima, keep);
        else
            advance_all(maxima, keep);
        // All scales first, so that their divisions overlap.
        for_slots<kRule>([&](auto slot) {
            if (!kQuantized || !values_[slot]) return;
            const State& state = tensor_.states[slot];
            const float absmax = bit_cast<float>(reduce_max(maxima[slot]));
            const float largest = nibble_scale(absmax, is_packed() && is_square(kRule, slot));
            if (is_blockwise()) state.scales[first_ / kBlock] = largest;
            scales_[slot] = reciprocal_of(is_blockwise() ? largest : state.new_maximum);
        });
        if (tensor_.update.stochastic || is_packed()) draw(tensor_.stream + first_, hashes_);
        if (tensor_.update.stochastic) round_block(param_, hashes_);
        tensor_.param.write(first_, count_, param_);
        for_slots<kRule>([&](auto slot) {
            if (!values_[slot]) return;
            const State& state = tensor_.states[slot];
            if constexpr (!kQuantized) return state.floats().write(first_, count_, values_[slot]);
            if (count_ < kBlock) std::fill(values_[slot] + count_, values_[slot] + kBlock, 0.0f);
            if (is_packed())
                encode_nibbles<is_square(kRule, slot)>(values_[slot], scales_[slot], hashes_,
                                                       slot_mixer(slot), codes_[slot]);
            else
                encode_state<is_signed(kRule, slot), is_square(kRule, slot)>(
                    values_[slot], scales_[slot], codes_[slot]);
            if (count_ < kBlock)
                std::copy_n(padded_[slot], bytes_for(count_), state.codes_at(bytes_for(first_)));
        });
    }

private:
    static constexpr int kUsualSlots = kRule == NYBBLE_ADEMAMIX ? 0b111
                                       : kRule == NYBBLE_ADAM   ? 0b11
                                                                : 0b1;

    // Whether the block may take the loop that has no special cases. Float state waits for memory.
    NYBBLE_INLINE bool is_plain() const {
        const NybbleUpdate& update = tensor_.update;
        return kQuantized && count_ == kBlock && update.slots == kUsualSlots &&
               !update.skip_zeros && update.coupled_decay == 0 &&
               absmax_of(grad_, kBlock) * std::abs(update.gradient_scale) < kGradientLimit;
    }

    static NybbleUpdate without_special_cases(NybbleUpdate update) {
        update.slots = kUsualSlots;
        update.skip_zeros = update.coupled_decay = 0;
        update.storage = NYBBLE_STATE_FLOAT;  // which has no limit on the gradient
        return update;
    }

    bool is_blockwise() const { return tensor_.update.storage != NYBBLE_STATE_PER_TENSOR; }
    bool is_packed() const { return kQuantized && tensor_.update.storage == NYBBLE_STATE_FOUR_BIT; }
    int64_t bytes_for(int64_t codes) const { return is_packed() ? (codes + 1) >> 1 : codes; }

    const Operands& tensor_;
    const int64_t first_;
    const int count_;
    float *param_, *grad_, *values_[kSlots] = {}, scales_[kSlots] = {};
    uint8_t* codes_[kSlots] = {};
    Buffer* const buffers_;
    uint8_t (*const padded_)[kBlock];
    Unsigned* const hashes_;
};

template <class Block> void step_chunk(const Operands& tensor, int64_t begin) {
    Scratch scratch;
    for (int64_t first = begin; first < std::min(begin + kChunk, tensor.count); first += kBlock)
        Block(tensor, first, scratch).step();
}

template <class Block> Measures measure_chunk(const Operands& tensor, int64_t begin) {
    Scratch scratch;
    Float sums[NYBBLE_MEASURED_MAXIMA] = {};
    Int maxima[kSlots] = {};
    const auto add = [&](int, const NybbleUpdate&, Float old, const Advanced<Float>& advanced,
                         const Float*) {
        const Float terms[] = {advanced.grad, old, advanced.direction};
        for (int row = 0; row < NYBBLE_MEASURED_MAXIMA; ++row)
            sums[row] = fma(terms[row], terms[row], sums[row]);
    };
    for (int64_t first = begin; first < std::min(begin + kChunk, tensor.count); first += kBlock)
        Block(tensor, first, scratch).advance_all(maxima, add);
    Measures measures;
    for (int row = 0; row < NYBBLE_MEASURED_MAXIMA; ++row) measures[row] = reduce_add(sums[row]);
    for (int slot = 0; slot < kSlots; ++slot)
        measures[NYBBLE_MEASURED_MAXIMA + slot] = bit_cast<float>(reduce_max(maxima[slot]));
    return measures;
}

// Calls `body` with a null pointer to the kind of Block that `update` needs.
template <class Body> void with_block_type(const NybbleUpdate& update, const Body& body) {
    with_rule(update.rule, [&](auto rule) {
        if (update.storage == NYBBLE_STATE_FLOAT)
            return body(static_cast<Block<rule(), false>*>(nullptr));
        body(static_cast<Block<rule(), true>*>(nullptr));
    });
}

// The chunks of all tensors, numbered in order.
class Chunks {
public:
    Chunks(const int64_t* table, int64_t tensors) : starts_(tensors + 1) {
        for (int64_t tensor = 0; tensor < tensors; ++tensor) {
            const int64_t count = table[NYBBLE_COUNTS * tensors + tensor];
            starts_[tensor + 1] = starts_[tensor] + ceil_div(count, kChunk);
            values_ += count;
        }
    }

    int64_t start(int64_t tensor) const { return starts_[tensor]; }

    // Calls body(chunk, tensor, index of the chunk's first value) on each, in parallel.
    template <class Body> void for_each(int64_t threads, const Body& body) const {
        const auto run = [&](int, int64_t begin, int64_t end) {
            for (int64_t chunk = begin, tensor = 0; chunk < end; ++chunk) {
                while (starts_[tensor + 1] <= chunk) ++tensor;
                body(chunk, tensor, (chunk - starts_[tensor]) * kChunk);
            }
        };
        parallel_for(useful_threads(threads, values_), starts_.back(), run);
    }

private:
    std::vector<int64_t> starts_;
    int64_t values_ = 0;
};

void gather_measures(const Measures* begin, const Measures* end, float* out, int64_t stride) {
    for (int row = 0; row < NYBBLE_MEASURES; ++row) {
        double sum = 0;
        int32_t largest = 0;
        for (const Measures* chunk = begin; chunk != end; ++chunk) {
            sum += (*chunk)[row];
            largest = std::max(largest, bit_cast<int32_t>((*chunk)[row]));
        }
        out[row * stride] = row < NYBBLE_MEASURED_MAXIMA ? float(sum) : bit_cast<float>(largest);
    }
}

}  // namespace
}  // namespace nybble

int nybble_optimizer_step(int64_t context, const NybbleUpdate* update, const int64_t* table,
                          int64_t tensors, const float* controls) {
    using namespace nybble;
    return guarded([&] {
        check_handled(*update);
        Chunks(table, tensors).for_each(context, [&](int64_t, int64_t index, int64_t begin) {
            const Operands tensor(*update, table, tensors, controls, index);
            if (tensor.is_skipped) return;
            with_block_type(*update, [&](auto* block) {
                step_chunk<std::remove_pointer_t<decltype(block)>>(tensor, begin);
            });
        });
    });
}

int nybble_optimizer_measure(int64_t context, const NybbleUpdate* update, const int64_t* table,
                             int64_t tensors, const float* controls, float* out) {
    using namespace nybble;
    return guarded([&] {
        check_handled(*update);
        const Chunks chunks(table, tensors);
        std::vector<Measures> parts(chunks.start(tensors));
        chunks.for_each(context, [&](int64_t chunk, int64_t index, int64_t begin) {
            const Operands tensor(*update, table, tensors, controls, index);
            with_block_type(*update, [&](auto* block) {
                parts[chunk] = measure_chunk<std::remove_pointer_t<decltype(block)>>(tensor, begin);
            });
        });
        for (int64_t tensor = 0; tensor < tensors; ++tensor) {
            gather_measures(parts.data() + chunks.start(tensor),
                            parts.data() + chunks.start(tensor + 1), out + tensor, tensors);
        }
    });
}
