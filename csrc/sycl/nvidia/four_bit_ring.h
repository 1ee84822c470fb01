// How NF4 and FP4 weights get from memory to NVIDIA's tensor cores.
//
// A work-group streams a tile of the stored matrix a round, through a ring of two slots in local
// memory. More slots are slower. A Piece has 32 weights, which share a scale. The level, the scale
// and their product are rounded to T.
#pragma once

#include "sycl/four_bit_product.h"
#include "sycl/lane_table.h"
#include "sycl/nvidia/instructions.h"
#include "sycl/nvidia/launch.h"

namespace nybble::nvidia::four_bit {

constexpr int kPieceWeights = BlockedNibbles::kRun, kWarpOutputs = 64;

// A work-group's warps stand kAcross side by side, and kDeep along the inputs. In a round, each
// takes kTurns times 32 inputs.
template <int kBatchRows, bool kIsTransposed> struct Tiling {
    static constexpr int kBatch = kBatchRows;
    static constexpr bool kTranspose = kIsTransposed;
    static constexpr int kAcross = !kTranspose ? 4 : kBatch > 16 ? 2 : 1, kDeep = kWarps / kAcross;
    static constexpr int kTurns = kBatch > 32 ? 1 : 2, kResidentGroups = kBatch > 16 ? 1 : 2;
    static constexpr int kOutputs = kAcross * kWarpOutputs, kInputs = kDeep * kTurns * 32;
    static constexpr int kRows = kTranspose ? kOutputs : kInputs;
    static constexpr int kPiecesInRow = (kTranspose ? kInputs : kOutputs) / kPieceWeights;
    // A work-item fetches one piece from each of so many neighbouring rows.
    static constexpr int kEach = kRows * kPiecesInRow / kItems;
};

template <class T, class Tiles> class Ring {
    static constexpr int kEach = Tiles::kEach, kPiecesInRow = Tiles::kPiecesInRow;
    static constexpr bool kTranspose = Tiles::kTranspose;
    // The tensor cores take weights in pairs, which belong to neighbouring inputs.
    static constexpr int kRowsInPair = kTranspose ? 1 : 2;

public:
    struct Memory {
        Quad pairs[256][8];  // the two levels of each byte, with a copy in every bank
        Piece codes[2][Tiles::kRows * kPiecesInRow];
        uint32_t scales[2][kPiecesInRow][Tiles::kRows / kRowsInPair + 4];  // of a pair of weights
        float nested_code[256];
    };

    // Inputs from `end` on count as zero. Work-items move back from rows past the last output.
    Ring(const Worker& worker, Memory& memory, const ProductOf<BlockedNibbles>& product,
         int first_output, int end)
        : worker_(worker), memory_(memory), weights_(product.weights),
          row_(worker.local_index() / kPiecesInRow * kEach),
          piece_(worker.local_index() % kPiecesInRow),
          columns_(int(kTranspose ? product.sizes.inputs : product.sizes.outputs)),
          output_(kTranspose ? std::min(first_output + row_, int(product.sizes.outputs) - kEach)
                             : first_output + piece_ * kPieceWeights),
          end_(kTranspose || output_ < columns_ ? end : 0) {
        if (!weights_.scales.nested()) return;
        nested_entry_ = weights_.scales.nested_code[worker.local_index() % 256];
        nested_offset_ = *weights_.scales.nested_offset;
    }

    // All work-items call this together, after their first requests.
    void fill_tables() {
        const LaneTable level(worker_, weights_.table);
        unroll<256 * 8 / kItems>([&](int turn) {
            const int at = turn * kItems + worker_.local_index(), byte = at / 8;
            memory_.pairs[byte][at % 8] =
                bit_cast<uint32_t>(narrow_pair<T>(level[byte >> 4], level[byte]));
        });
        if (!weights_.scales.nested()) return;
        memory_.nested_code[worker_.local_index() % 256] = nested_entry_;
        worker_.barrier();
    }

    // Scales may be nested, so they wait in registers.
    void request(int slot, int start) {
        const int input = start + (kTranspose ? piece_ * kPieceWeights : row_);
        const int row = kTranspose ? output_ : input, column = kTranspose ? input : output_;
        const uint8_t* first = weights_.packed + ((int64_t{row} * columns_ + column) >> 1);
        is_inside_ = input < end_;
        unroll<kEach>([&](int i) {
            copy_piece(address(slot, row_ + i, piece_), first + int64_t{i} * (columns_ >> 1),
                       is_inside_);
        });
        end_slot();
        if (is_inside_) weights_.fetch(row, column, columns_, stored_);
    }

    // All work-items call this together. After it, the other slot is free.
    void await(int slot) {
        Pack<float, kEach> scales;
        unroll<kEach>([&](int i) { scales[i] = stored_[i].scale; });
        if (weights_.scales.nested())
            unroll<kEach>([&](int i) {
                scales[i] = memory_.nested_code[stored_[i].code] * scales[i] + nested_offset_;
            });
        if (!is_inside_) scales = {};
        Pack<Pack<T, 2>, kEach / kRowsInPair> pairs;
        unroll<kEach / kRowsInPair>([&](int i) {
            pairs[i] = narrow_pair<T>(scales[i * kRowsInPair], scales[(i + 1) * kRowsInPair - 1]);
        });
        Whole::store(memory_.scales[slot][piece_], row_ / kRowsInPair,
                     __builtin_bit_cast(Pack<uint32_t, kEach / kRowsInPair>, pairs));
        await_all_slots_but<0>(), worker_.barrier();
    }

    // Of 32 outputs and 32 inputs of the round, lane l gets the weights of outputs 4 (l / 4) + i
    // for the 8 inputs from 8 (l % 4) on.
    Pack<Piece, 4> decode(int slot, int first_output, int first_input) const {
        const int lane = worker_.lane(), top = kTranspose ? first_output : first_input;
        const int piece = (kTranspose ? first_input : first_output) / kPieceWeights;
        const uint32_t* scales = memory_.scales[slot][piece] + top / kRowsInPair;
        const uint32_t pairs = local_address(memory_.pairs) + 4 * lane;
        const auto scaled = [&](uint32_t word, int byte, uint32_t by) {
            return multiply_pairs<T>(look_up(word, byte, sizeof(Quad[8]), pairs), by);
        };
        Pack<Piece, 4> values;
        if constexpr (kTranspose) {
            const Piece words = load_fragments(address(slot, top + lane % 8 * 4 + lane / 8, piece));
            const Piece own = Whole::load<4>(scales, lane / 4 * 4);
            unroll<16>(
                [&](int i) { values[i / 4][i % 4] = scaled(words[i / 4], i % 4, own[i / 4]); });
        } else {
            const int row = top + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
            const Piece words = load_transposed_fragments(address(slot, row, piece));
            const Piece own = Whole::load<4>(scales, lane % 4 * 4);
            unroll<4>([&](int pair) {
                // A half has four outputs of one input. After this, a byte has two inputs of one.
                const uint32_t swapped = (words[pair] ^ words[pair] >> 20) & 0x0f0f;
                const uint32_t word = words[pair] ^ swapped ^ swapped << 20;
                unroll<4>(
                    [&](int i) { values[i][pair] = scaled(word, i % 2 * 2 + i / 2, own[pair]); });
            });
        }
        return values;
    }

private:
    // Pieces trade places, so that the eight rows of a fragment lie in different banks.
    uint32_t address(int slot, unsigned row, unsigned piece) const {
        const unsigned among_eight = kTranspose ? row / 4 % 8 : row / 8 % 4 * 2 + row % 2;
        return local_address(memory_.codes[slot]) +
               ((row * kPiecesInRow + piece) ^ among_eight) * sizeof(Piece);
    }

    const Worker& worker_;
    Memory& memory_;
    const BlockedNibbles& weights_;
    const int row_, piece_, columns_, output_, end_;
    float nested_entry_ = 0, nested_offset_ = 0;
    bool is_inside_ = false;
    BlockedNibbles::Stored stored_[kEach] = {};
};

}  // namespace nybble::nvidia::four_bit
