// The work between the products as single ops, for the models that blocks.cpp cannot run.
#include "cpu/decoder/attention.h"

using namespace nybble;

namespace {

std::vector<NybbleSpan> spans_of(const NybbleAttention& a, const int32_t* lengths, int64_t rows,
                                 int64_t tokens) {
    std::vector<NybbleSpan> spans;
    for (int64_t row = 0; row < rows; ++row)
        check_span(a, spans.emplace_back(NybbleSpan{row, lengths[row], tokens}));
    return spans;
}

}  // namespace

int nybble_add_and_norm(int64_t context, const void* x, NybbleDtype dtype, int64_t rows,
                        int64_t size, const void* own_weight, float factor, const void* residual,
                        const void* weight, float eps, float offset, void* total, void* normed) {
    return guarded([&] {
        const OpenMpTeam team = {useful_threads(context, rows * size)};
        const PerThread<float, struct Rows> memory(team.size(), 2 * size);
        const Norming norm = {eps, offset};
        team.run(rows, [&](int thread, int64_t row) {
            float *added = memory[thread], *sum = added + size;
            read_floats({x, dtype}, row * size, size, added);
            norm(added, size, {own_weight, dtype}, added);
            std::fill_n(sum, size, 0.0f);
            if (residual) read_floats({residual, dtype}, row * size, size, sum);
            add_scaled(added, factor, size, sum);
            write_floats(sum, size, total, dtype, row * size);
            norm(sum, size, {weight, dtype}, sum);
            write_floats(sum, size, normed, dtype, row * size);
        });
    });
}

int nybble_gated(int64_t context, const void* gate, NybbleDtype dtype, int64_t rows, int64_t size,
                 int64_t stride, const void* up, int64_t activation, void* out) {
    constexpr int64_t kPiece = 1024;
    const int64_t pieces = ceil_div(size, kPiece);
    const OpenMpTeam team = {useful_threads(context, rows * size)};
    team.run(rows * pieces, [&](int, int64_t piece) {
        const int64_t row = piece / pieces, first = piece % pieces * kPiece;
        const int64_t count = std::min(kPiece, size - first);
        float gates[kPiece], ups[kPiece];
        read_floats({gate, dtype}, row * stride + first, count, gates);
        read_floats({up, dtype}, row * stride + first, count, ups);
        apply_gate(gates, ups, count, activation);
        write_floats(gates, count, out, dtype, row * size + first);
    });
    return 0;
}

int nybble_rotate_and_store(int64_t context, const void* queries, NybbleDtype dtype, int64_t rows,
                            int64_t tokens, int64_t heads, int64_t size, int64_t key_heads,
                            int64_t capacity, void* keys, void* values, float* scales,
                            const int32_t* lengths, const void* new_keys, const void* new_values,
                            const float* rotations, int64_t pairs, const void* query_weight,
                            const void* key_weight, float eps, float offset, void* out) {
    return guarded([&] {
        NybbleAttention a = {heads, key_heads, size, capacity, keys, values, scales, dtype};
        a.rotations = rotations, a.pairs = pairs;
        a.query_norm = {query_weight, dtype}, a.key_norm = {key_weight, dtype};
        const auto spans = spans_of(a, lengths, rows, tokens);
        const int64_t wide = heads * size, narrow = key_heads * size;
        const OpenMpTeam team = {useful_threads(context, rows * tokens * wide)};
        const PerThread<float, struct Heads> memory(team.size(), wide + 2 * narrow);
        team.run(rows * tokens, [&](int thread, int64_t token) {
            float* all = memory[thread];
            read_floats({queries, dtype}, token * wide, wide, all);
            read_floats({new_keys, dtype}, token * narrow, narrow, all + wide);
            read_floats({new_values, dtype}, token * narrow, narrow, all + wide + narrow);
            const NybbleSpan& span = spans[token / tokens];
            rotate_and_store(a, {eps, offset}, span.row, span.start + token % tokens, all);
            write_floats(all, wide, out, dtype, token * wide);
        });
    });
}

int nybble_attend(int64_t context, const void* queries, NybbleDtype dtype, int64_t rows,
                  int64_t tokens, int64_t heads, int64_t size, int64_t key_heads, int64_t capacity,
                  void* keys, void* values, float* scales, const int32_t* lengths, float scale,
                  int64_t window, float softcap, const float* sinks, void* out) {
    return guarded([&] {
        NybbleAttention a = {heads, key_heads, size, capacity, keys, values, scales, dtype};
        a.scale = scale, a.window = window, a.softcap = softcap, a.sinks = sinks;
        const auto spans = spans_of(a, lengths, rows, tokens);
        const int64_t count = rows * tokens * heads * size;
        float* floats = scratch<float, struct Queries>(2 * count);
        read_floats({queries, dtype}, 0, count, floats);
        const int64_t longest = rows ? *std::max_element(lengths, lengths + rows) + tokens : 0;
        const OpenMpTeam team = {useful_threads(context, count * longest)};
        Attention(a, floats, heads * size, floats + count).run(team, spans);
        write_floats(floats + count, count, out, dtype, 0);
    });
}
