// The 4-bit product of a large batch, which is bound by arithmetic: cache-sized panels are decoded
// into a reused buffer, and a register-tiled kernel multiplies them, with the batch along the
// lanes. Weights in groups take this way too, with a form and a product of their own.
#pragma once

#include "cpu/four_bit_product.h"

namespace nybble {

constexpr int kTileVectors = kRegisters / 8;  // of the batch, in one register tile
constexpr int kTileBatch = kTileVectors * kLanes;
constexpr int kPanelWords = 256;  // along the inputs
constexpr int kChunkBatch = 256;  // rows of x that share one decoding of W
// A panel's strips each fetch a share of the part of x that comes next. Left to the hardware, the
// first strip would wait for all of it.
constexpr int kFetchedPerStep = kTileBatch * kStrip / kPanelOutputs;

// Where the outputs lie along the stored rows, a panel reads too little of each for the hardware.
constexpr int kRowsAhead = 16;

// sums[r, :] += sum over c of w[r, c] * x[c, :], where w is laid out as W is.
template <class Form, int kRows, int kVectors, bool kTranspose, class Word>
void multiply_tile(const Word* w, const Word* x, int64_t depth, float* sums, const Word* to_fetch) {
    constexpr int kRowStride = kTranspose ? kPanelWords : 1,
                  kDepthStride = kTranspose ? 1 : kPanelOutputs;
    Float acc[kRows][kVectors];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
        acc[i / kVectors][i % kVectors] = load(sums + i * kLanes);
    for (int64_t c = 0; c < depth; ++c, x += kVectors * kLanes, w += kDepthStride) {
        prefetch<kToL2>(to_fetch, c * kFetchedPerStep * int{sizeof(Word)});
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v)
                acc[r][v] = Form::multiply_add(w[r * kRowStride], x + v * kLanes, acc[r][v]);
        }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i)
        store(sums + i * kLanes, acc[i / kVectors][i % kVectors]);
}

template <class Form, bool kTranspose, class Word>
void multiply_strip(const Word* w, const Word* x, int64_t depth, int64_t width, float* sums,
                    const Word* to_fetch) {
    with_constant<kTileVectors>(width / kLanes, [&](auto vectors) {
        constexpr int kRows = kStrip * vectors() <= kRegisters * 3 / 4 ? kStrip : kStrip / 2;
        for (int r = 0; r < kStrip; r += kRows)
            multiply_tile<Form, kRows, vectors(), kTranspose>(
                w + r * (kTranspose ? kPanelWords : 1), x, depth, sums + r * width, to_fetch);
    });
}

// Some rows of x, cut into tiles of up to kTileBatch rows. A tile is stored as [words, width].
template <class Form> struct Chunk {
    using Word = typename Form::Word;

    Word* tiles;
    int64_t batch, words;

    int64_t width_at(int64_t first) const {
        return std::min<int64_t>(kTileBatch, ceil_div(batch - first, kLanes) * kLanes);
    }
    Word* part_at(int64_t first, int64_t word) const {
        return tiles + first * words + word * width_at(first);
    }
    // In the order in which the panels read them.
    const Word* part_after(int64_t first, int64_t word, int64_t depth) const {
        if (first + kTileBatch < batch) return part_at(first + kTileBatch, word);
        return part_at(0, (word + depth) % words);
    }

    template <class T> void fill(const T* x, int64_t inputs, int64_t begin, int64_t end) const {
        const auto word_of = [=](int64_t row, int64_t input) {
            return Form::word_at(x + row * inputs + input, inputs - input);
        };
        for (int64_t first = 0; first < batch; first += kTileBatch) {
            const int64_t width = width_at(first);
            Word* tile = part_at(first, 0);
            for (int64_t from = begin; from < end; from += 16) {
                const int64_t to = std::min(from + 16, end);
                for (int64_t m = 0; m < width; ++m)
                    for (int64_t c = from; c < to; ++c)
                        tile[c * width + m] =
                            first + m < batch ? word_of(first + m, c * Form::kInputsInWord) : 0;
            }
        }
    }
};

template <class Form> struct PanelBuffers {
    typename Form::Word weights[kPanelOutputs * kPanelWords];
    float sums[kPanelOutputs * kChunkBatch];  // for each tile of the chunk, [kPanelOutputs, width]
};

// Adds the product with the words [word, word + depth) to the sums of `count` outputs.
template <class Form, bool kTranspose, class Product>
void multiply_panel(const Product& p, const typename Form::Decoder& decoder,
                    const Chunk<Form>& chunk, int64_t output, int64_t count, int64_t word,
                    int64_t depth, PanelBuffers<Form>& buffers) {
    const int64_t input = word * Form::kInputsInWord;
    const int64_t inputs = std::min(depth * Form::kInputsInWord, p.inputs - input);
    if (!kTranspose) {
        for (int64_t c = 0; c < inputs; c += Form::kInputsInWord) {
            for (int r = 0; r < Form::kInputsInWord; ++r)
                p.weight.fetch((input + c + r + kRowsAhead) * p.outputs + output, count);
            Form::decode_outputs(p, decoder, output, input + c, count,
                                 buffers.weights + c / Form::kInputsInWord * kPanelOutputs);
        }
    }
    // A strip that is used once goes to the same place each time, which stays in the L1 cache.
    const int64_t strip_stride = !kTranspose ? 1 : chunk.batch > kTileBatch ? kPanelWords : 0;
    for (int64_t first = 0; first < chunk.batch; first += kTileBatch) {
        const int64_t width = chunk.width_at(first);
        const auto* next = chunk.part_after(first, word, depth);
        for (int64_t j = 0; j < count; j += kStrip) {
            auto* strip = buffers.weights + j * strip_stride;
            for (int64_t r = 0;
                 kTranspose && first == 0 && r < std::min<int64_t>(kStrip, count - j); ++r) {
                // What follows in this row, or else the start of the row a panel further on.
                const int64_t row = (output + j + r) * p.inputs;
                p.weight.fetch(input + inputs < p.inputs ? row + input + inputs
                                                         : row + kPanelOutputs * p.inputs,
                               kPanelWords * Form::kInputsInWord);
                Form::decode_inputs(p, decoder, output + j + r, input, inputs,
                                    strip + r * kPanelWords);
            }
            // A short strip also multiplies stale rows; their sums are never read.
            multiply_strip<Form, kTranspose>(strip, chunk.part_at(first, word), depth, width,
                                             buffers.sums + first * kPanelOutputs + j * width,
                                             next + j / kStrip * kPanelWords * kFetchedPerStep);
        }
    }
}

template <class Form, class Product, class T>
void multiply_outputs(const Product& p, const Chunk<Form>& chunk, int64_t begin, int64_t end,
                      PanelBuffers<Form>& buffers, T* out) {
    const typename Form::Decoder decoder(p.weight.table);
    const auto multiply =
        p.transpose ? multiply_panel<Form, true, Product> : multiply_panel<Form, false, Product>;
    for (int64_t output = begin; output < end; output += kPanelOutputs) {
        const int64_t count = std::min<int64_t>(kPanelOutputs, end - output);
        std::fill_n(buffers.sums, kPanelOutputs * ceil_div(chunk.batch, kLanes) * kLanes, 0.0f);
        for (int64_t word = 0; word < chunk.words; word += kPanelWords)
            multiply(p, decoder, chunk, output, count, word,
                     std::min<int64_t>(kPanelWords, chunk.words - word), buffers);
        for (int64_t m = 0; m < chunk.batch; ++m) {
            const int64_t first = m - m % kTileBatch, width = chunk.width_at(first);
            const float* sums = buffers.sums + first * kPanelOutputs + (m - first);
            for (int64_t j = 0; j < count; ++j)
                out[m * p.outputs + output + j] =
                    from_float<T>(sums[j * width] + p.bias[output + j]);
        }
    }
}

template <class Form, class Product, class T>
void multiply_in_panels(const Product& p, const T* x, T* out) {
    const int64_t most_rows = ceil_div(std::min<int64_t>(p.batch, kChunkBatch), kLanes) * kLanes;
    const int64_t words = ceil_div(p.inputs, Form::kInputsInWord);
    auto* tiles = scratch<typename Form::Word, struct InputTiles>(most_rows * words);
    auto* buffers = scratch<PanelBuffers<Form>, Form>(p.threads);
    for (int64_t first = 0; first < p.batch; first += kChunkBatch) {
        const Chunk<Form> chunk = {tiles, std::min<int64_t>(kChunkBatch, p.batch - first), words};
        parallel_for(p.threads, words, [&](int, int64_t begin, int64_t end) {
            chunk.fill(x + first * p.inputs, p.inputs, begin, end);
        });
        // Shares start on whole decoding runs where the outputs lie along the stored rows.
        const int64_t unit = p.transpose ? kStrip : kDecodeRun;
        parallel_for(p.threads, ceil_div(p.outputs, unit),
                     [&](int thread, int64_t begin, int64_t end) {
                         multiply_outputs(p, chunk, begin * unit, std::min(end * unit, p.outputs),
                                          buffers[thread], out + first * p.outputs);
                     });
    }
}

}  // namespace nybble
