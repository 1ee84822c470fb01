// All blocks of a transformer in one call, for the tokens of a prompt or for one step.
#include "cpu/decoder/attention.h"
#include "cpu/decoder/mixture.h"

namespace nybble {
namespace {

class Pass {
public:
    Pass(Team& team, const NybbleModel& model, std::vector<NybbleSpan> spans,
         const float* embeddings)
        : team_(team), model_(model), norm_{model.eps, model.norm_offset}, size_(model.size),
          spans_(std::move(spans)), factor_(model.embedding_factor) {
        for (const NybbleSpan& span : spans_)
            for (int64_t i = 0; i < span.count; ++i)
                tokens_.push_back({span.row, span.start + i, 1});
        const int64_t count = tokens_.size() * size_;
        x_ = scratch<float, struct Hidden>(3 * count);
        added_ = x_ + count, residual_ = added_ + count;
        std::copy_n(embeddings, count, added_);
        std::fill_n(residual_, count, 0.0f);
    }

    void run(const NybbleBlock& block, bool is_last) {
        const NybbleAttention& a = block.attention;
        for (const NybbleSpan& span : spans_) check_span(a, span);
        const auto [heads, width] = project(block.attention_inputs, 3, block.before_attention);
        each_row(team_, tokens_.size(), width,
                 [&, heads = heads, width = width](int, int64_t token) {
                     rotate_and_store(a, norm_, tokens_[token].row, tokens_[token].start,
                                      heads + token * width);
                 });
        if (is_last) keep_last_tokens(heads, width);

        float* attended = scratch<float, struct Attended>(tokens_.size() * a.heads * a.size);
        Attention(a, heads, width, attended).run(team_, spans_);
        Linears(team_, &block.attention_output, 1, tokens_.size())
            .run(attended, a.heads * a.size, added_, [](int64_t) {});
        own_norm_ = block.after_attention, factor_ = model_.residual_factor;

        if (block.mixture.chosen) {
            float* logits = project(&block.mixture.router, 1, block.before_mlp).first;
            Mixture(team_, block.mixture, logits, tokens_.size())
                .run(x_, model_.activation, added_);
        } else {
            feed_forward(block);
        }
        own_norm_ = block.after_mlp;
    }

    void finish(float* out) const {
        for (size_t token = 0; token < tokens_.size(); ++token)
            add_and_norm(token, model_.last_norm, out);
    }

private:
    void feed_forward(const NybbleBlock& block) const {
        float* gates = project(block.mlp_inputs, 3, block.before_mlp).first;
        const int64_t inner = block.mlp_output.weight.inputs;
        Linears(team_, &block.mlp_output, 1, tokens_.size())
            .run(gates, 2 * inner, added_, [&](int64_t token) {
                float* gate = gates + 2 * token * inner;
                apply_gate(gate, gate + inner, inner, model_.activation);
            });
    }

    void add_and_norm(int64_t token, NybbleFloats weight, float* out) const {
        float *added = added_ + token * size_, *residual = residual_ + token * size_;
        if (own_norm_.values) norm_(added, size_, own_norm_, added);
        add_scaled(added, factor_, size_, residual);
        norm_(residual, size_, weight, out + token * size_);
    }

    // Returns the layers' outputs, and how many a token has.
    std::pair<float*, int64_t> project(const NybbleLinear* layers, int count,
                                       NybbleFloats norm) const {
        Linears linears(team_, layers, count, tokens_.size());
        float* out = scratch<float, struct Projected>(tokens_.size() * linears.outputs());
        linears.run(x_, size_, out, [&](int64_t token) { add_and_norm(token, norm, x_); });
        return {out, linears.outputs()};
    }

    // Once the last block has cached their keys, nothing depends on the other tokens.
    void keep_last_tokens(float* heads, int64_t width) {
        int64_t end = 0;
        for (size_t i = 0; i < spans_.size(); ++i) {
            end += spans_[i].count;
            spans_[i] = tokens_[end - 1];
            std::memmove(heads + i * width, heads + (end - 1) * width, width * sizeof(float));
            std::memmove(residual_ + i * size_, residual_ + (end - 1) * size_,
                         size_ * sizeof(float));
        }
        tokens_ = spans_;
    }

    Team& team_;
    const NybbleModel& model_;
    const Norming norm_;
    const int64_t size_;
    std::vector<NybbleSpan> spans_, tokens_;
    // `added_` is the last layer's output. It has yet to get `own_norm_` and `factor_`, and to be
    // added to the residual.
    float *x_, *added_, *residual_;
    NybbleFloats own_norm_ = {};
    float factor_;
};

Team& team_of(int64_t context) { return *reinterpret_cast<Team*>(context); }

}  // namespace
}  // namespace nybble

using namespace nybble;

int64_t nybble_open_team(int64_t threads) { return reinterpret_cast<int64_t>(new Team(threads)); }

void nybble_close_team(int64_t team) { delete &team_of(team); }

int nybble_run_blocks(int64_t context, const NybbleModel* model, const NybbleBlock* blocks,
                      const NybbleSpan* spans, int64_t span_count, const float* embeddings,
                      float* out) {
    return guarded([&] {
        Pass pass(team_of(context), *model, {spans, spans + span_count}, embeddings);
        for (int64_t i = 0; i < model->blocks; ++i) pass.run(blocks[i], i + 1 == model->blocks);
        pass.finish(out);
    });
}

int nybble_run_linear(int64_t context, const NybbleLinear* layer, const float* x, int64_t tokens,
                      float* out) {
    return guarded([&] {
        Linears(team_of(context), layer, 1, tokens).run(x, layer->weight.inputs, out, [](int64_t) {
        });
    });
}

void nybble_limit_openmp(int64_t threads) {
#ifdef NYBBLE_GNU_OPENMP
    omp_set_num_threads(int(threads));
#endif
}
