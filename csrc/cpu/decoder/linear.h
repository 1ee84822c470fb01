// Linear layers that read one input, as one job for a team.
#pragma once

#include "cpu/decoder/streamed.h"
#include "cpu/decoder/team.h"
#include "cpu/groups.h"

#if defined(NYBBLE_ISA_AVX512) || defined(NYBBLE_ISA_AVX2)
#define NYBBLE_HAS_PANELS
#include "cpu/decoder/panels.h"
#endif

namespace nybble {

// The tokens [first, end) that one expert reads.
struct Group {
    int64_t expert, first, end;
};

class Linears {
    static constexpr int64_t kValuesInTask = 1 << 18, kMostRows = 256, kTokensInTask = 264;
    // Where there is VNNI, more tokens than this are worth the error of 8 bits.
    static constexpr int64_t kMostPreciseTokens = 128;

public:
    // With `groups`, the one layer is a stack of so many `experts`.
    Linears(Team& team, const NybbleLinear* layers, int count, int64_t tokens,
            std::vector<Group> groups = {}, int64_t experts = 1)
        : team_(team), layers_(layers), count_(count), tokens_(tokens),
          inputs_(layers->weight.inputs), runs_(inputs_ / kDotRun), groups_(std::move(groups)) {
        bool has_nibbles = false;
        for (int i = 0; i < count; ++i) {
            outputs_ += layers[i].weight.outputs / experts, ranks_ += layers[i].down.outputs;
            has_nibbles |= layers[i].weight.elements == NYBBLE_NIBBLES;
        }
        place_arranged_inputs();
        if (!has_nibbles) return;
        if (tokens > 4 * std::max<int64_t>(groups_.size(), 1))
            with_fixed_point([&](auto* runs) {
                panel_inputs_ =
                    scratch<std::decay_t<decltype(*runs)>, struct FixedRuns>(tokens * runs_);
            });
        if (!panel_inputs_)
            dot_inputs_ = scratch<NibbleDot::Activations, struct Runs>(tokens * runs_);
    }

    int64_t outputs() const { return outputs_; }

    // First calls make(token), which leaves that token's input in `x`. `out` is [tokens, outputs].
    template <class Make> void run(const float* x, int64_t stride, float* out, const Make& make) {
        each_row(team_, tokens_, inputs_, [&](int, int64_t token) {
            make(token);
            prepare(x + token * stride, token);
        });
        multiply_all(x, stride, out);
    }

private:
    int64_t arranged_size() const { return GroupProduct::arranged_size(inputs_); }

    // Matrices in groups share a copy of the input, unless they want it in different forms.
    void place_arranged_inputs() {
        const int64_t size = (tokens_ + 1) * arranged_size();
        float *memory = nullptr, *shared[GroupProduct::kArrangements] = {};
        for (int i = 0; i < count_; ++i) {
            const NybbleMatrix& m = layers_[i].weight;
            if (m.elements != NYBBLE_IN_GROUPS) continue;
            if (!memory) memory = scratch<float, struct ArrangedInputs>(count_ * size);
            float*& alike = shared[GroupProduct::arrangement(m.layout)];
            arranged_[i] = !m.order && alike ? alike : memory + i * size;
            if (!m.order) alike = arranged_[i];
            std::fill_n(arranged_[i] + tokens_ * arranged_size(), arranged_size(), 0.0f);
        }
    }

    void arrange(const float* x, int64_t token) const {
        for (int i = 0; i < count_; ++i) {
            if (!arranged_[i] || std::count(arranged_, arranged_ + i, arranged_[i])) continue;
            float* row = arranged_[i] + token * arranged_size();
            const uint32_t* order = layers_[i].weight.order;
            for (int64_t c = 0; order && c < inputs_; ++c)
                row[c] = x[std::min<int64_t>(order[c], inputs_ - 1)];
            GroupProduct::arrange(layers_[i].weight.layout, order ? row : x, row);
        }
    }

    // Calls body(runs) with `panel_inputs_` in its type, if this build has panels.
    template <class Body> void with_fixed_point([[maybe_unused]] const Body& body) const {
#ifdef __AVX512VNNI__
        if (tokens_ > kMostPreciseTokens * std::max<int64_t>(groups_.size(), 1))
            return body(static_cast<panels::Run<Fixed8>*>(panel_inputs_));
#endif
#ifdef NYBBLE_HAS_PANELS
        body(static_cast<panels::Run<Fixed16>*>(panel_inputs_));
#endif
    }

    void prepare(const float* x, int64_t token) const {
        arrange(x, token);
        if (panel_inputs_)
            with_fixed_point([&](auto* runs) { prepare_runs(x, runs_, tokens_, runs + token); });
        for (int64_t run = 0; dot_inputs_ && run < runs_; ++run)
            dot_inputs_[token * runs_ + run] = NibbleDot::prepare(x + run * kDotRun);
    }

    void multiply_all(const float* x, int64_t stride, float* out) const {
        std::vector<Product> first, second;
        for (const auto [expert, begin, end] : groups_)
            first.push_back({&layers_->weight, x, stride, out, outputs_, layers_->bias, 1, false,
                             begin, end, expert * outputs_, outputs_, arranged_[0]});
        if (!first.empty()) return multiply(first);

        const auto whole = [&](Product product) {
            product.end_token = tokens_, product.outputs = product.matrix->outputs;
            return product;
        };
        float* reduced = scratch<float, struct Reduced>(tokens_ * ranks_);
        for (const NybbleLinear* layer = layers_; layer < layers_ + count_; ++layer) {
            if (!layer->weight.outputs) continue;
            first.push_back(whole({&layer->weight, x, stride, out, outputs_, layer->bias, 1}));
            first.back().arranged = arranged_[layer - layers_];
            if (layer->down.outputs) {
                first.push_back(whole({&layer->down, x, stride, reduced, ranks_, {}, 1}));
                second.push_back(
                    whole({&layer->up, reduced, ranks_, out, outputs_, {}, layer->scaling, true}));
            }
            out += layer->weight.outputs, reduced += layer->down.outputs;
        }
        multiply(first);
        if (ranks_) multiply(second);
    }

    static GroupedWeight grouped(const NybbleMatrix& m) { return {m.layout, m.groups}; }

    bool is_in_panels(const NybbleMatrix& m) const {
        return m.elements == NYBBLE_NIBBLES && !dot_inputs_;
    }

    int64_t rows_in_task(const NybbleMatrix& m) const {
        if (is_in_panels(m)) return kTileWidth;
        // Long tasks keep memory busy, but each thread needs several.
        const int64_t share = outputs_ * std::max<int64_t>(groups_.size(), 1) / (4 * team_.size());
        return std::clamp<int64_t>(std::min(kValuesInTask / m.inputs, share) / 16 * 16, 16,
                                   kMostRows);
    }

    void multiply(const std::vector<Product>& products) const {
        int64_t strips = 0, most_scales = 0;
        for (const Product& p : products) {
            strips += ceil_div(p.outputs, rows_in_task(*p.matrix));
            most_scales = std::max(most_scales, rows_in_task(*p.matrix) * runs_);
            if (p.arranged)
                most_scales = std::max(most_scales, GroupProduct::floats_for(grouped(*p.matrix)));
        }
        // With few rows, the tokens are shared out too.
        const int64_t parts = std::max(ceil_div(tokens_, kTokensInTask),
                                       std::min(ceil_div(6 * team_.size(), strips), tokens_ / 96));
        const int64_t part = ceil_div(tokens_, parts * kTileRows) * kTileRows;
        std::vector<int64_t> starts = {0};
        for (const Product& p : products)
            starts.push_back(starts.back() + ceil_div(p.outputs, rows_in_task(*p.matrix)) *
                                                 ceil_div(p.end_token - p.first_token, part));
        const int64_t most_sums = std::max(part * kTileWidth, kStreamedTokens * kMostRows);
        const PerThread<float, struct Sums> memory(team_.size(),
                                                   most_sums + kMostRows + most_scales);
        team_.run(starts.back(), [&](int thread, int64_t task) {
            const auto start = std::upper_bound(starts.begin(), starts.end(), task) - 1;
            const Product& p = products[start - starts.begin()];
            const int64_t rows = rows_in_task(*p.matrix), own = ceil_div(p.outputs, rows);
            const int64_t first = (task - *start) % own * rows;
            const int64_t token = p.first_token + (task - *start) / own * part;
            multiply_rows(p, p.first_row + first, std::min(rows, p.outputs - first), token,
                          std::min(token + part, p.end_token), memory[thread],
                          memory[thread] + most_sums);
        });
    }

    void multiply_rows(const Product& p, int64_t first, int64_t count, int64_t token, int64_t end,
                       float* sums, float* spare) const {
        const NybbleMatrix& m = *p.matrix;
        const auto in_groups = [&](const auto& stream) {
            for (; token < end; token += kStreamedTokens) {
                const int64_t tokens = std::min<int64_t>(kStreamedTokens, end - token);
                stream(tokens);
                p.finish(sums, count, token, tokens, first, count, spare);
            }
        };
        const auto stream = [&](auto type, int64_t tokens) {
            stream_values(static_cast<const decltype(type)*>(m.stored.values) + first * m.inputs,
                          count, m.inputs, p.x + token * p.x_stride, p.x_stride, tokens, sums,
                          count);
        };
        if (m.elements == NYBBLE_FLOATS)
            return in_groups([&](int64_t tokens) {
                with_dtype(m.stored.dtype, [&](auto type) { stream(type, tokens); });
            });
        if (m.elements == NYBBLE_IN_GROUPS) {
            const GroupedWeight w = grouped(m);
            GroupProduct product(w, spare + kMostRows);
            return in_groups([&](int64_t tokens) {
                product.multiply(first, count, p.arranged + token * arranged_size(), tokens, sums,
                                 count);
            });
        }
        if (m.elements == NYBBLE_BYTES)
            return in_groups([&](int64_t tokens) {
                stream(int8_t{}, tokens);
                const float* absmax = static_cast<const float*>(m.absmax) + first;
                for (int64_t t = 0; t < tokens; ++t)
                    for (int64_t r = 0; r < count; ++r)
                        sums[t * count + r] *= absmax[r] * (1.0f / 127);
            });

        const auto* packed = static_cast<const uint8_t*>(m.stored.values) + first * m.inputs / 2;
        const float* scales = scales_of_rows(m, first, count, spare + kMostRows);
        if (panel_inputs_) {
            std::fill_n(sums, (end - token) * kTileWidth, 0.0f);
            with_fixed_point([&](const auto* runs) {
                multiply_runs(m.table, packed, scales, count, runs_, runs + token, tokens_,
                              end - token, sums);
            });
            return p.finish(sums, kTileWidth, token, end - token, first, count, spare);
        }
        const NibbleDot dot(m.table);
        in_groups([&](int64_t tokens) {
            stream_nibbles(dot, packed, scales, count, runs_, dot_inputs_ + token * runs_, tokens,
                           sums, count);
        });
    }

    Team& team_;
    const NybbleLinear* layers_;
    const int count_;
    const int64_t tokens_, inputs_, runs_;
    const std::vector<Group> groups_;
    int64_t outputs_ = 0, ranks_ = 0;
    // The input as the 4-bit products take it: in one of these forms, or in none.
    NibbleDot::Activations* dot_inputs_ = nullptr;
    void* panel_inputs_ = nullptr;
    float* arranged_[3] = {};  // for each layer that is in groups
};

}  // namespace nybble
