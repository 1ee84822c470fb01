// A mixture of experts. Each choice of a token is a row, and the rows are sorted by expert.
#pragma once

#include <numeric>
#include <utility>

#include "cpu/decoder/linear.h"

namespace nybble {

class Mixture {
public:
    // `logits` are the router's, [tokens, experts]. They are overwritten.
    Mixture(Team& team, const NybbleMixture& settings, float* logits, int64_t tokens)
        : team_(team), m_(settings), experts_(m_.router.weight.outputs), tokens_(tokens),
          choices_(tokens * m_.chosen), order_(choices_.size()) {
        each_row(team, tokens, 4 * experts_, [&](int, int64_t token) {
            choose(logits + token * experts_, &choices_[token * m_.chosen]);
        });
        std::iota(order_.begin(), order_.end(), 0);
        std::sort(order_.begin(), order_.end(), [&](int64_t a, int64_t b) {
            return std::pair(choices_[a].expert, a) < std::pair(choices_[b].expert, b);
        });
        for (size_t row = 0; row < order_.size(); ++row) {
            Choice& choice = choices_[order_[row]];
            if (groups_.empty() || groups_.back().expert != choice.expert)
                groups_.push_back({choice.expert, int64_t(row), 0});
            choice.row = row, groups_.back().end = row + 1;
        }
    }

    // `x` and `out` are [tokens, size].
    void run(const float* x, bool is_gelu, float* out) const {
        const int64_t size = m_.gate_up.weight.inputs, inner = m_.down.weight.inputs;
        const int64_t rows = order_.size();
        float* wide = scratch<float, struct ExpertRows>(rows * (size + 3 * inner));
        float *gates = wide + rows * size, *gated = gates + rows * 2 * inner;
        Linears(team_, &m_.gate_up, 1, rows, groups_, experts_)
            .run(wide, size, gates, [&](int64_t row) {
                std::copy_n(x + order_[row] / m_.chosen * size, size, wide + row * size);
            });
        Linears(team_, &m_.down, 1, rows, groups_, experts_)
            .run(gated, inner, wide, [&](int64_t row) {
                activate(gates + row * 2 * inner, inner, is_gelu, gated + row * inner);
            });
        each_row(team_, tokens_, size * m_.chosen, [&](int, int64_t token) {
            std::fill_n(out + token * size, size, 0.0f);
            for (int64_t i = token * m_.chosen; i < (token + 1) * m_.chosen; ++i)
                add_scaled(wide + choices_[i].row * size, choices_[i].share, size,
                           out + token * size);
        });
    }

private:
    struct Choice {
        int64_t expert, row;
        float share;
    };

    // A NaN among the logits makes every share NaN.
    void choose(float* logits, Choice* choices) const {
        const float top = *std::max_element(logits, logits + experts_);
        float all = 0, chosen = 0;
        for (int64_t i = 0; i < experts_; ++i) all += logits[i] = std::exp(logits[i] - top);
        for (Choice* choice = choices; choice < choices + m_.chosen; ++choice) {
            float* best = std::max_element(logits, logits + experts_);
            *choice = {best - logits, 0, *best};
            chosen += std::exchange(*best, -1.0f);
        }
        const float total = m_.shares_sum_to_one && !std::isnan(all) ? chosen : all;
        for (int64_t i = 0; i < m_.chosen; ++i) choices[i].share /= total;
    }

    void activate(float* both, int64_t count, bool is_gelu, float* out) const {
        if (!m_.is_clamped) {
            std::copy_n(both, count, out);
            return apply_gate(out, both + count, count, is_gelu);
        }
        for (int64_t i = 0; i < count; ++i) {
            out[i] = std::min(both[2 * i], m_.limit) * m_.steepness;
            both[i] = (std::clamp(both[2 * i + 1], -m_.limit, m_.limit) + 1) / m_.steepness;
        }
        apply_gate(out, both, count, false);
    }

    Team& team_;
    const NybbleMixture& m_;
    const int64_t experts_, tokens_;
    std::vector<Choice> choices_;
    std::vector<int64_t> order_;  // the choice that each row stands for
    std::vector<Group> groups_;
};

}  // namespace nybble
