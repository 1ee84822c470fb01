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

using Measures = std::array<float, NYBBLE_MEASURES>;
struct alignas(64) Buffer {
    float values[kBlock];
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
    NybbleStorage storage;
    bool is_signed;
    float new_maximum;

    Floats floats() const { return {data, NYBBLE_FLOAT32}; }
    uint8_t* codes_at(int64_t index) const { return reinterpret_cast<uint8_t*>(data) + index; }

    float* read(int64_t first, int count, Buffer& buffer) const {
        if (storage == NYBBLE_STATE_FLOAT) return floats().read(first, count, buffer);
        uint8_t padded[kBlock];
        const uint8_t* codes = codes_at(first);
        if (count < kBlock) {
            std::fill(std::copy_n(codes, count, padded), padded + kBlock, zero_code(is_signed));
            codes = padded;
        }
        const float scale = scales[storage == NYBBLE_STATE_BLOCKWISE ? first / kBlock : 0];
        (is_signed ? decode_state<true> : decode_state<false>)(codes, scale, buffer.values);
        return buffer.values;
    }

    void write(int64_t first, int count, const float* values) const {
        if (storage == NYBBLE_STATE_FLOAT) return floats().write(first, count, values);
        float scale = new_maximum;
        if (storage == NYBBLE_STATE_BLOCKWISE)
            scale = scales[first / kBlock] = stored_scale(absmax_of(values, kBlock));
        uint8_t padded[kBlock];
        uint8_t* codes = count < kBlock ? padded : codes_at(first);
        (is_signed ? encode_state<true> : encode_state<false>)(values, scale, codes);
        if (count < kBlock) std::copy_n(padded, count, codes_at(first));
    }
};

// One column of the table and of the controls.
struct Operands {
    NybbleUpdate update;
    int64_t count;
    uint32_t stream;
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
        update.gradient_scale *= control(NYBBLE_GRADIENT_FACTOR);
        update.lr *= control(NYBBLE_DIRECTION_FACTOR);
        count = entry(NYBBLE_COUNTS);
        stream = uint32_t(entry(NYBBLE_STREAMS));
        param = {address(NYBBLE_PARAMS), update.param_dtype};
        grad = {address(NYBBLE_GRADS), update.grad_dtype};
        for (int slot = 0; slot < kSlots; ++slot) {
            states[slot] = {address(NYBBLE_STATES + slot),
                            reinterpret_cast<float*>(address(NYBBLE_STATE_SCALES + slot)),
                            update.storage, is_signed(update.rule, slot),
                            control(NYBBLE_NEW_MAXIMA + slot)};
        }
    }
};

// A block as floats.
struct Block {
    Buffer buffers[2 + kSlots];
    int64_t first;
    int count;
    float *param, *grad, *slots[kSlots];

    Block(const Operands& tensor, int64_t first)
        : first(first), count(int(std::min<int64_t>(kBlock, tensor.count - first))) {
        param = tensor.param.read(first, count, buffers[0]);
        grad = tensor.grad.read(first, count, buffers[1]);
        for (int slot = 0; slot < kSlots; ++slot) {
            slots[slot] = has_slot(tensor.update, slot)
                              ? tensor.states[slot].read(first, count, buffers[2 + slot])
                              : nullptr;
        }
    }

    // Calls use(index, old parameter, what `advance` gives, new slots) for each vector.
    template <NybbleRule kRule, class Use>
    NYBBLE_INLINE void advance_all(const Operands& tensor, const Use& use) const {
        const NybbleUpdate update = tensor.update;  // a copy, which no store can alias
        // Memory would idle while the codes are worked on, so later blocks are asked for now.
        const int64_t ahead = std::min(first + kPrefetchDistance, tensor.count - count);
        for (int i = 0; i < count; i += kLanes) {
            __builtin_prefetch(tensor.param.at(ahead + i));
            __builtin_prefetch(tensor.grad.at(ahead + i));
            Float values[kSlots] = {};
            for (int slot = 0; slot < max_slots(kRule); ++slot)
                if (slots[slot]) values[slot] = load(slots[slot] + i);
            const Float old = load(param + i);
            const Advanced<Float> advanced = advance<kRule>(update, old, load(grad + i), values);
            use(i, old, advanced, values);
        }
    }
};

template <NybbleRule kRule> void step_block(const Operands& tensor, int64_t first) {
    const Block block(tensor, first);
    block.advance_all<kRule>(tensor, [&](int i, Float, Advanced<Float> advanced, Float* values) {
        store(block.param + i, advanced.param);
        for (int slot = 0; slot < max_slots(kRule); ++slot)
            if (block.slots[slot]) store(block.slots[slot] + i, values[slot]);
    });
    if (tensor.update.stochastic) {
        const Unsigned counters = Unsigned(lane_numbers()) + (tensor.stream + uint32_t(first));
        for (int i = 0; i < block.count; i += kLanes)
            store(block.param + i, round_at_random(load(block.param + i), counters + uint32_t(i)));
    }
    tensor.param.write(first, block.count, block.param);
    for (int slot = 0; slot < kSlots; ++slot) {
        if (float* values = block.slots[slot]) {
            std::fill(values + block.count, values + kBlock, 0.0f);  // with eps 0, padding is NaN
            tensor.states[slot].write(first, block.count, values);
        }
    }
}

template <NybbleRule kRule> Measures measure_chunk(const Operands& tensor, int64_t begin) {
    Float sums[NYBBLE_MEASURED_MAXIMA] = {};
    Int maxima[kSlots] = {};
    for (int64_t first = begin; first < std::min(begin + kChunk, tensor.count); first += kBlock) {
        const Block block(tensor, first);
        block.advance_all<kRule>(tensor, [&](int i, Float old, Advanced<Float> to, Float* values) {
            const Int is_inside = lane_numbers() < block.count - i;
            const Float terms[] = {to.grad, old, is_inside ? to.direction : Float{}};
            for (int row = 0; row < NYBBLE_MEASURED_MAXIMA; ++row)
                sums[row] = fma(terms[row], terms[row], sums[row]);
            for (int slot = 0; slot < max_slots(kRule); ++slot)
                maxima[slot] = max(maxima[slot], magnitude_bits(values[slot]) & is_inside);
        });
    }
    Measures measures;
    for (int row = 0; row < NYBBLE_MEASURED_MAXIMA; ++row) measures[row] = reduce_add(sums[row]);
    for (int slot = 0; slot < kSlots; ++slot)
        measures[NYBBLE_MEASURED_MAXIMA + slot] = bit_cast<float>(reduce_max(maxima[slot]));
    return measures;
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
        Chunks(table, tensors).for_each(context, [&](int64_t, int64_t index, int64_t begin) {
            const Operands tensor(*update, table, tensors, controls, index);
            const int64_t end = std::min(begin + kChunk, tensor.count);
            with_rule(update->rule, [&](auto rule) {
                for (int64_t first = begin; first < end; first += kBlock)
                    step_block<rule()>(tensor, first);
            });
        });
    });
}

int nybble_optimizer_measure(int64_t context, const NybbleUpdate* update, const int64_t* table,
                             int64_t tensors, const float* controls, float* out) {
    using namespace nybble;
    return guarded([&] {
        const Chunks chunks(table, tensors);
        std::vector<Measures> parts(chunks.start(tensors));
        chunks.for_each(context, [&](int64_t chunk, int64_t index, int64_t begin) {
            const Operands tensor(*update, table, tensors, controls, index);
            with_rule(update->rule,
                      [&](auto rule) { parts[chunk] = measure_chunk<rule()>(tensor, begin); });
        });
        for (int64_t tensor = 0; tensor < tensors; ++tensor) {
            gather_measures(parts.data() + chunks.start(tensor),
                            parts.data() + chunks.start(tensor + 1), out + tensor, tensors);
        }
    });
}
