// Laying out x and a strip of a packed W as AMX's tiles read them.
#pragma once

#include "cpu/bfloat16_pairs.h"

namespace nybble::tiles {

constexpr int kSide = 16, kStepInputs = 2 * kSide;
// A strip of W is decoded into the L1 cache, and meets every row of the chunk of x there.
constexpr int kStripOutputs = 2 * kSide, kStripInputs = 512;
// The gap between rows spreads a tile over the cache's sets, and takes what spills from them.
constexpr int kStripStride = kStripInputs + kDecodeRun;

using Square = Unsigned[kSide];

NYBBLE_INLINE void transpose(Square& rows) {
#pragma GCC unroll 4
    for (int half = kSide / 2; half > 0; half /= 2) {
        const Int lanes = lane_numbers(), first = lanes & half ? lanes + kLanes - half : lanes;
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) {
            if (i & half) continue;
            const __m512i upper = __m512i(rows[i]), lower = __m512i(rows[i + half]);
            rows[i] = Unsigned(_mm512_permutex2var_epi32(upper, __m512i(first), lower));
            rows[i + half] =
                Unsigned(_mm512_permutex2var_epi32(upper, __m512i(first + half), lower));
        }
    }
}

// Such rows are decoded in the order of PairDot, which takes half the work.
inline bool has_whole_runs(const PackedProduct& p) {
    return p.transpose && p.inputs % kDotRun == 0 && !has_short_blocks(p);
}

// Some rows of x as pairs of inputs, [tiles, pairs, kSide]. Zeros fill the last tile and run.
struct Chunk {
    uint32_t* words;
    int64_t batch, runs;

    int64_t tiles() const { return ceil_div(batch, kSide); }
    int64_t tile_words() const { return runs * kDotRun / 2 * kSide; }
    uint32_t* at(int64_t tile, int64_t input) const {
        return words + tile * tile_words() + input / 2 * kSide;
    }

    void fill(const PackedProduct& p, const BFloat16* x, int64_t tile, int64_t input) const {
        const int64_t count = std::min<int64_t>(kDotRun, p.inputs - input);
        const uint64_t inside = ~uint64_t{0} >> (kDotRun - count);
        Square steps[2] = {};
        for (int m = 0; m < std::min<int64_t>(kSide, batch - tile * kSide); ++m) {
            const BFloat16* run = x + (tile * kSide + m) * p.inputs + input;
            PairDot::Activations pairs = {
                {Unsigned(_mm512_maskz_loadu_epi16(__mmask32(inside), run)),
                 Unsigned(_mm512_maskz_loadu_epi16(__mmask32(inside >> 32), run + kStepInputs))}};
            if (has_whole_runs(p)) pairs = PairDot::arrange(pairs.steps[0], pairs.steps[1]);
            for (int s = 0; s < 2; ++s) steps[s][m] = pairs.steps[s];
        }
        for (Square& step : steps) transpose(step);
        std::memcpy(at(tile, input), steps, sizeof steps);
    }
};

// The place of a strip in W. Its rows beyond `outputs` are stale, and their sums are never read.
struct Strip {
    int64_t output, outputs, input, inputs;
};

struct DecodedStrip {
    BFloat16 weights[kDecodeRun + kStripOutputs * kStripStride];

    BFloat16* row(int64_t index) { return weights + kDecodeRun + index * kStripStride; }
};

template <class ScaleOf>
NYBBLE_INLINE void decode_whole_runs(const PackedTensor& weight, const ScaleOf& scale_of,
                                     int64_t first, int64_t count, BFloat16* out) {
    const PairDot dot(weight.table);
    for (int64_t i = 0; i < count; i += kDotRun) {
        const float scale = scale_of((first + i) >> weight.scales.block_shift);
        const auto pairs = dot.decode<1>(weight.packed + ((first + i) >> 1), &scale);
        for (int s = 0; s < 2; ++s) store_as(out + i + s * kStepInputs, pairs.steps[s]);
    }
}

// The strips of a part, which has `inputs` from `input` on, fetch the next outputs' share of W
// between them. They do so in the order in which it is stored, in which memory is fastest.
struct Fetcher {
    int64_t row, input, inputs, done = 0;

    NYBBLE_INLINE void fetch_more(const PackedTensor& weight, int64_t row_length) {
        weight.fetch(row * row_length + input + done, kStripInputs);
        if ((done += kStripInputs) >= inputs) done = 0, ++row;
    }
};

inline void decode_rows(const PackedProduct& p, const Strip& strip, Fetcher& fetcher,
                        DecodedStrip& decoded) {
    // Copies, which no store can alias.
    const PackedTensor weight = p.weight;
    const int64_t length = p.inputs, count = strip.inputs, total = p.outputs * length;
    const bool is_whole = has_whole_runs(p);
    for (int64_t r = 0; r < strip.outputs; ++r) {
        fetcher.fetch_more(weight, length);
        const int64_t first = (strip.output + r) * length + strip.input;
        BFloat16* row = decoded.row(r);
        if (!is_whole) {
            // Parts of runs are slow, so the ends spill into the gaps.
            const int64_t lead = first % kDecodeRun;
            const int64_t end = std::min(ceil_div(first + count, kDecodeRun) * kDecodeRun, total);
            weight.decode(PairDecoder(weight.table), first - lead, end - first + lead, row - lead);
            std::fill(row + count, row + ceil_div(count, kStepInputs) * kStepInputs, BFloat16{});
        } else if (weight.scales.nested()) {
            const auto scale_of = [&](int64_t block) { return weight.scales.decoded(block); };
            decode_whole_runs(weight, scale_of, first, count, row);
        } else {
            const auto scale_of = [&](int64_t block) { return weight.scales.plain(block); };
            decode_whole_runs(weight, scale_of, first, count, row);
        }
    }
}

// For the product whose outputs lie along the stored rows.
inline void decode_columns(const PackedProduct& p, const Strip& strip, DecodedStrip& decoded) {
    const PackedTensor weight = p.weight;
    const PairDecoder decoder(weight.table);
    const int64_t length = p.outputs, outputs = strip.outputs;
    for (int64_t step = 0; step < strip.inputs; step += kStepInputs) {
        BFloat16 rows[kStepInputs][kStripOutputs] = {};
        for (int64_t c = 0; c < std::min<int64_t>(kStepInputs, strip.inputs - step); ++c) {
            const int64_t first = (strip.input + step + c) * length + strip.output;
            weight.fetch(first + kStepInputs * length, 1);
            if (outputs == kDecodeRun && first % kDecodeRun == 0)
                decode_run(decoder, weight.packed + (first >> 1),
                           weight.scales.of_block(first >> weight.scales.block_shift), rows[c]);
            else
                weight.decode(decoder, first, outputs, rows[c]);
        }
        for (int r = 0; r < kStripOutputs; r += kSide) {
            Square pairs;
            for (int k = 0; k < kSide; ++k)
                pairs[k] = load_words(rows[2 * k] + r) | load_words(rows[2 * k + 1] + r) << 16;
            transpose(pairs);
            for (int k = 0; k < kSide; ++k) store_as(decoded.row(r + k) + step, pairs[k]);
        }
    }
}

}  // namespace nybble::tiles
