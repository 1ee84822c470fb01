// Attention to the filled part of a cache. The heads that share a key read it together.
#pragma once

#include "cpu/decoder/cache.h"
#include "cpu/decoder/team.h"

namespace nybble {

// c[m, j] += sum over k of a[m * a_row + k * a_column] * b[k, j], for j below kTileWidth.
inline void add_product(int64_t rows, int64_t depth, const float* a, int64_t a_row,
                        int64_t a_column, const float* b, float* c, int64_t stride) {
    for (; rows > 0; rows -= kTileRows, a += kTileRows * a_row, c += kTileRows * stride) {
        with_constant<kTileRows>(rows, [=](auto count) {
            Float sums[count()][kTileVectors];
            unrolled<count(), kTileVectors>(
                [&](int m, int v) { sums[m][v] = load(c + m * stride + v * kLanes); });
            for (int64_t k = 0; k < depth; ++k)
                unrolled<count(), kTileVectors>([&](int m, int v) {
                    sums[m][v] = fma(broadcast(a[m * a_row + k * a_column]),
                                     load(b + k * stride + v * kLanes), sums[m][v]);
                });
            unrolled<count(), kTileVectors>(
                [&](int m, int v) { store(c + m * stride + v * kLanes, sums[m][v]); });
        });
    }
}

class Attention {
    // Keys are read a tile at a time. One token's keys are also cut into parts, for more threads;
    // their length is fixed, so that the result does not depend on the number of those.
    static constexpr int kTile = 48, kPart = 8 * kTile;
    static constexpr float kUnseen = -1e30f;

public:
    // A token's queries are `stride` apart, and its results follow one another.
    Attention(const NybbleAttention& settings, const float* queries, int64_t stride, float* out)
        : a_(settings), group_(a_.heads / a_.key_heads),
          width_(ceil_div(a_.size, kTileWidth) * kTileWidth), queries_(queries), stride_(stride),
          out_(out) {}

    template <class Threads> void run(Threads& team, const std::vector<NybbleSpan>& spans) const {
        std::vector<Task> tasks;
        int64_t token = 0, parts = 0;
        for (const NybbleSpan& span : spans) {
            const int64_t count =
                span.count > 1 ? ceil_div(span.count * group_, kTileWidth) : parts_of(span.start);
            for (int64_t head = 0; head < a_.key_heads; ++head)
                for (int64_t i = 0; i < count; ++i)
                    tasks.push_back({span, token, head, i, span.count > 1 ? -1 : parts++});
            token += span.count;
        }
        const int64_t part_size = group_ * (width_ + kLanes);
        float* partial = scratch<float, struct PartialResults>(parts * part_size);
        const PerThread<float, struct AttentionMemory> memory(
            team.size(), kTile * width_ + group_ * kPart + (kTile + 2 * a_.size) * kTileWidth);
        team.run(tasks.size(), [&](int thread, int64_t index) {
            const Task& task = tasks[index];
            if (task.result < 0) return attend_with_many(task, memory[thread]);
            attend_to_part(task, memory[thread], partial + task.result * part_size);
        });
        for (const Task& task : tasks)
            if (task.result >= 0 && task.index == 0) join(task, partial + task.result * part_size);
    }

private:
    struct Task {
        NybbleSpan span;
        int64_t token, key_head, index, result;
    };

    int64_t first_seen(int64_t place) const {
        return a_.window ? std::max<int64_t>(place + 1 - a_.window, 0) : 0;
    }
    int64_t parts_of(int64_t place) const { return ceil_div(place + 1 - first_seen(place), kPart); }
    float sink_of(int64_t head) const { return a_.sinks ? a_.sinks[head] : kUnseen; }

    NYBBLE_INLINE Float score_of(Float product) const {
        if (!a_.softcap) return product * a_.scale;
        return a_.softcap * (1 - 2 / (1 + exp(product * (2 * a_.scale / a_.softcap))));
    }

    // For one token, the lanes run along a head. Each head's result is its weighted values, and
    // after all those come its largest score and the sum of its weights.
    void attend_to_part(const Task& task, float* tile, float* result) const {
        const int64_t first = first_seen(task.span.start) + task.index * kPart, size = a_.size;
        const int64_t count = std::min<int64_t>(kPart, task.span.start + 1 - first);
        const int64_t slot = slot_of(a_, task.span.row, task.key_head, first);
        const float* queries = queries_ + task.token * stride_ + task.key_head * group_ * size;
        float *scores = tile + kTile * width_, *totals = result + group_ * width_;
        for (int64_t at = 0; at < count; at += kTile) {
            const int64_t keys = std::min<int64_t>(kTile, count - at);
            read_heads(a_, kKeys, slot + at, keys, width_, tile);
            for (int64_t head = 0; head < group_; ++head)
                for (int64_t key = 0; key < keys; ++key) {
                    Float sum = {};
                    each_vector(size, [&](int64_t i, auto n) {
                        sum = fma(load(queries + head * size + i, n), load(tile + key * width_ + i),
                                  sum);
                    });
                    scores[head * kPart + at + key] = reduce_add(sum);
                }
        }
        for (int64_t head = 0; head < group_; ++head)
            weigh(scores + head * kPart, count, totals + 2 * head);
        std::fill_n(result, group_ * width_, 0.0f);
        for (int64_t at = 0; at < count; at += kTile) {
            const int64_t keys = std::min<int64_t>(kTile, count - at);
            read_heads(a_, kValues, slot + at, keys, width_, tile);
            for (int64_t i = 0; i < width_; i += kTileWidth)
                add_product(group_, keys, scores + at, kPart, 1, tile + i, result + i, width_);
        }
    }

    void weigh(float* scores, int64_t count, float* totals) const {
        Float largest = broadcast(kUnseen), sum = {};
        each_vector(count, [&](int64_t i, auto n) {
            const Float score =
                lane_numbers() < int(n) ? score_of(load(scores + i, n)) : broadcast(kUnseen);
            store(scores + i, score);
            largest = max_of(largest, score);
        });
        float top = kUnseen;
        for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, float(largest[lane]));
        for (int64_t i = 0; i < count; i += kLanes) {
            const Float weights = exp(load(scores + i) - top);
            store(scores + i, weights);
            sum += weights;
        }
        totals[0] = top, totals[1] = reduce_add(sum);
    }

    void join(const Task& task, const float* results) const {
        const int64_t parts = parts_of(task.span.start), step = group_ * (width_ + kLanes);
        for (int64_t head = 0; head < group_; ++head) {
            const float* totals = results + group_ * width_ + 2 * head;
            const float sink = sink_of(task.key_head * group_ + head);
            float top = sink;
            for (int64_t i = 0; i < parts; ++i) top = std::max(top, totals[i * step]);
            const auto share = [&](int64_t i) { return std::exp(totals[i * step] - top); };
            float sum = a_.sinks ? std::exp(sink - top) : 0;
            for (int64_t i = 0; i < parts; ++i) sum += share(i) * totals[i * step + 1];
            float* out = out_ + (task.token * a_.heads + task.key_head * group_ + head) * a_.size;
            std::fill_n(out, a_.size, 0.0f);
            for (int64_t i = 0; i < parts; ++i)
                add_scaled(results + i * step + head * width_, share(i) / sum, a_.size, out);
        }
    }

    // For a prompt, each lane is one head of one token, so the softmax never crosses lanes.
    void attend_with_many(const Task& task, float* tile) const {
        const int64_t size = a_.size, begin = task.index * kTileWidth;
        const int64_t lanes = std::min<int64_t>(kTileWidth, task.span.count * group_ - begin);
        float *scores = tile + kTile * width_, *queries = scores + kTile * kTileWidth;
        float* sums = queries + size * kTileWidth;
        int32_t places[kTileWidth], heads[kTileWidth];
        for (int lane = 0; lane < kTileWidth; ++lane) {
            const int64_t pair = begin + std::min<int64_t>(lane, lanes - 1);
            places[lane] = task.span.start + pair / group_;
            heads[lane] = task.key_head * group_ + pair % group_;
            const float* query =
                queries_ + (task.token + pair / group_) * stride_ + heads[lane] * size;
            for (int64_t i = 0; i < size; ++i) queries[i * kTileWidth + lane] = query[i];
        }
        std::fill_n(sums, size * kTileWidth, 0.0f);
        Float tops[kTileVectors], totals[kTileVectors];
        for (int lane = 0; lane < kTileWidth; ++lane)
            tops[lane / kLanes][lane % kLanes] = sink_of(heads[lane]);
        std::fill_n(totals, kTileVectors, broadcast(a_.sinks ? 1 : 0));

        const int64_t end = places[kTileWidth - 1] + 1;
        const int32_t window = first_seen(end) ? a_.window : end;
        for (int64_t at = first_seen(places[0]); at < end; at += kTile) {
            const int64_t keys = std::min<int64_t>(kTile, end - at);
            const int64_t slot = slot_of(a_, task.span.row, task.key_head, at);
            read_heads(a_, kKeys, slot, keys, width_, tile);
            std::fill_n(scores, keys * kTileWidth, 0.0f);
            add_product(keys, size, tile, width_, 1, queries, scores, kTileWidth);
            for (int v = 0; v < kTileVectors; ++v) {
                const Unsigned ages = Unsigned(load_as<Int>(places + v * kLanes) - int32_t(at));
                weigh_lanes(scores + v * kLanes, keys, ages, window, tops[v], totals[v],
                            sums + v * kLanes);
            }
            read_heads(a_, kValues, slot, keys, width_, tile);
            add_product(size, keys, tile, 1, width_, scores, sums, kTileWidth);
        }
        for (int lane = 0; lane < lanes; ++lane) {
            const int64_t token = task.token + places[lane] - task.span.start;
            float* out = out_ + (token * a_.heads + heads[lane]) * size;
            const float factor = 1 / totals[lane / kLanes][lane % kLanes];
            for (int64_t i = 0; i < size; ++i) out[i] = sums[i * kTileWidth + lane] * factor;
        }
    }

    // `ages` say how far the first key lies behind each query. Those of later keys wrap around.
    // What a lane gathers before its first seen key is wiped out by that key's larger score.
    void weigh_lanes(float* scores, int64_t keys, Unsigned ages, uint32_t window, Float& top,
                     Float& total, float* sums) const {
        Float largest = top;
        for (int64_t key = 0; key < keys; ++key, ages -= 1) {
            float* place = scores + key * kTileWidth;
            const Float score = ages < window ? score_of(load(place)) : broadcast(kUnseen);
            store(place, score);
            largest = max_of(largest, score);
        }
        const Float kept = exp(top - largest);
        Float sum = total * kept;
        for (float* place = scores; place < scores + keys * kTileWidth; place += kTileWidth) {
            const Float weights = exp(load(place) - largest);
            store(place, weights);
            sum += weights;
        }
        for (float* place = sums; place < sums + a_.size * kTileWidth; place += kTileWidth)
            store(place, load(place) * kept);
        top = largest, total = sum;
    }

    const NybbleAttention a_;
    const int64_t group_, width_;
    const float* queries_;
    const int64_t stride_;
    float* out_;
};

}  // namespace nybble
