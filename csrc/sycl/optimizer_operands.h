// The tensors of an optimizer step as its kernels see them. A sub-group takes one chunk of one.
#pragma once

#include <vector>

#include "math/dynamic_map.h"
#include "math/nibble_state.h"
#include "math/rules.h"
#include "sycl/blocks.h"
#include "sycl/lane_table.h"

namespace nybble {

constexpr int kOptimizerChunk = 2 * Shape::kStretch;

// A lane's run is shorter than in other streams, because it has up to seven numbers for each value.
constexpr int kValues = std::min(kRun, 4), kSweep = kLanes * kValues;
using Values = Pack<float, kValues>;
using Bytes = Pack<uint8_t, kValues>;

// A column of the table, with the numbers of its chunks among those of all tensors.
struct TensorEntry {
    int64_t rows[NYBBLE_TABLE_ROWS], first_chunk, end_chunk;
    bool aligned;

    // Told that an address is global, a GPU need not find that out at each access.
    template <class T> T* address(int row) const {
        return reinterpret_cast<typename sycl::decorated_global_ptr<T>::pointer>(rows[row]);
    }
};

// The table in the device's memory.
struct TensorTable {
    const TensorEntry* entries;
    int64_t tensors, chunks = 0;

    TensorTable(const int64_t* table, int64_t tensors) : tensors(tensors) {
        std::vector<TensorEntry> columns(tensors);
        for (int64_t tensor = 0; tensor < tensors; ++tensor) {
            TensorEntry& entry = columns[tensor];
            for (int row = 0; row < NYBBLE_TABLE_ROWS; ++row)
                entry.rows[row] = table[row * tensors + tensor];
            entry.first_chunk = chunks;
            entry.end_chunk = chunks += ceil_div(entry.rows[NYBBLE_COUNTS], kOptimizerChunk);
            entry.aligned =
                std::all_of(entry.rows + NYBBLE_PARAMS, entry.rows + NYBBLE_STATE_SCALES,
                            [](int64_t address) { return address % sizeof(Quad) == 0; });
        }
        entries =
            static_cast<TensorEntry*>(allocate(tensors * sizeof(TensorEntry), columns.data()));
    }

    int64_t tensor_of(int64_t chunk) const {
        int64_t low = 0, high = tensors - 1;
        while (low < high) {
            const int64_t middle = (low + high) / 2;
            if (entries[middle].end_chunk <= chunk)
                low = middle + 1;
            else
                high = middle;
        }
        return low;
    }
};

struct StepArguments {
    NybbleUpdate update;
    TensorTable table;
    const float* controls;
};

// Where a chunk lies. Finding that out also folds its tensor's controls into `update`.
class ChunkPlace {
    const StepArguments& arguments_;
    const int64_t tensor_;

public:
    const TensorEntry entry;
    const int64_t begin, end;
    const bool is_skipped;
    uint32_t stream;

    ChunkPlace(const StepArguments& arguments, int64_t chunk, NybbleUpdate& update)
        : arguments_(arguments), tensor_(arguments.table.tensor_of(chunk)),
          entry(arguments.table.entries[tensor_]),
          begin((chunk - entry.first_chunk) * kOptimizerChunk),
          end(std::min(begin + kOptimizerChunk, entry.rows[NYBBLE_COUNTS])),
          is_skipped(update.live && control(NYBBLE_SKIP) != 0) {
        const auto control_at = [&](int row) { return control(row); };
        take_controls(update, control_at);
        stream = first_counter(update, entry.rows[NYBBLE_STREAMS], control_at);
    }

    float control(int row) const {
        const float* controls = arguments_.controls;
        return controls ? controls[row * arguments_.table.tensors + tensor_] : 1.0f;
    }
};

// The distance between the values of a run, and between the runs of neighbouring lanes.
constexpr int kItemStride = Shape::kLanesAreWords ? kLanes : 1;
constexpr int kLaneStride = Shape::kLanesAreWords ? 1 : kValues;

// Where a lane's run lies in a tensor. Dtypes and edges are told apart at each access, so that one
// kernel serves them all.
struct RunPlace {
    int64_t at;
    int left;  // of the chunk, from `at` on
    bool whole;

    bool holds(int item) const { return whole || item * kItemStride < left; }

    uint32_t hash(uint32_t stream, int item) const {
        return hash_of(stream + uint32_t(at) + item * kItemStride);
    }

    template <class T> Pack<T, kValues> load(const T* data) const {
        if (kItemStride == 1 && whole) return Whole::load<kValues>(data, at);
        Pack<T, kValues> pack;
        with_access(whole, [&](auto access) {
            unroll<kValues>([&](int i) {
                const int offset = i * kItemStride;
                pack[i] = access.holds(offset, left) ? (data + at)[offset] : T{};
            });
        });
        return pack;
    }

    template <class T> void store(T* data, const Pack<T, kValues>& pack) const {
        if (kItemStride == 1 && whole) return Whole::store(data, at, pack);
        with_access(whole, [&](auto access) {
            unroll<kValues>([&](int i) {
                if (access.holds(i * kItemStride, left)) (data + at)[i * kItemStride] = pack[i];
            });
        });
    }

    Values load(const TensorEntry& entry, int row, NybbleDtype dtype) const {
        return with_dtype(
            dtype, [&](auto type) { return widen(load(entry.address<decltype(type)>(row))); });
    }

    void store(const TensorEntry& entry, int row, NybbleDtype dtype, const Values& values) const {
        with_dtype(dtype, [&](auto type) {
            store(entry.address<decltype(type)>(row), narrow<decltype(type)>(values));
        });
    }
};

inline Values load_nibbles(const RunPlace& place, const uint8_t* pairs, bool is_square,
                           float scale) {
    Values values;
    unroll<kValues>([&](int i) {
        const int64_t at = place.at + i * kItemStride;
        const uint32_t pair = place.holds(i) ? pairs[at >> 1] : 0;
        values[i] = nibble_entry(at & 1 ? pair & 15 : pair >> 4, is_square) * scale;
    });
    return values;
}

// The owner of an even value writes the byte. All lanes of the sub-group must call this together.
inline void store_nibbles(const Worker& worker, const RunPlace& place, uint8_t* pairs,
                          const Bytes& codes) {
    unroll<kValues>([&](int i) {
        const int64_t at = place.at + i * kItemStride;
        uint32_t next = codes[i ^ 1];
        if constexpr (kItemStride > 1)
            next = sycl::permute_group_by_xor(worker.sub_group(), uint32_t{codes[i]}, 1);
        const bool is_even = (kItemStride > 1 ? at : i) % 2 == 0;
        if (is_even && place.holds(i)) pairs[at >> 1] = uint8_t(codes[i] << 4 | next);
    });
}

// The lines of the unsigned map, followed by those of the signed one.
constexpr Pack<float, 16> join(const float (&first)[8], const float (&second)[8]) {
    Pack<float, 16> both{};
    for (int i = 0; i < 8; ++i) both.items[i] = first[i], both.items[8 + i] = second[i];
    return both;
}
constexpr auto kSlopes = join(DecadeLines<false>().slopes, DecadeLines<true>().slopes);
constexpr auto kDrops = join(DecadeLines<false>().drops, DecadeLines<true>().drops);

// Decodes both dynamic maps. All lanes of the sub-group must call it together.
class StateDecoder {
public:
    explicit StateDecoder(const Worker& worker)
        : slopes_(worker, kSlopes), drops_(worker, kDrops) {}

    Values operator()(const Bytes& codes, bool is_signed, float scale) const {
        return is_signed ? decode<true>(codes, scale) : decode<false>(codes, scale);
    }

    template <bool kSigned> float entry(int code) const {
        return dynamic_entry<kSigned>(float(code), [&](uint32_t exponent) {
            const uint32_t line = (exponent & 7) + 8 * kSigned;
            return Line<float>{slopes_[line], drops_[line]};
        });
    }

private:
    template <bool kSigned> Values decode(const Bytes& codes, float scale) const {
        Values values;
        unroll<kValues>([&](int i) { values[i] = entry<kSigned>(codes[i]) * scale; });
        return values;
    }

    LaneTable<float> slopes_, drops_;
};

template <bool kSigned, bool kSquare, int N>
Pack<uint8_t, N> encode_run(const Pack<float, N>& values, float reciprocal) {
    Pack<uint8_t, N> codes;
    unroll<N>(
        [&](int i) { codes[i] = uint8_t(dynamic_code<kSigned, kSquare>(values[i] * reciprocal)); });
    return codes;
}

template <int N>
Pack<uint8_t, N> encode_state(const Pack<float, N>& values, NybbleRule rule, int slot,
                              float reciprocal) {
    if (!is_signed(rule, slot)) return encode_run<false, true>(values, reciprocal);
    if (is_square(rule, slot)) return encode_run<true, true>(values, reciprocal);
    return encode_run<true, false>(values, reciprocal);
}

}  // namespace nybble
