// How NF4 and FP4 weights get from memory to NVIDIA's tensor cores.
//
// A work-group streams a tile of the stored matrix a round, through a ring in local memory. A Piece
// has 32 weights, which share a scale. The level, the scale and their product are rounded to T.
#pragma once

#include "sycl/four_bit_product.h"
#include "sycl/lane_table.h"
#include "sycl/nvidia/instructions.h"
#include "sycl/nvidia/launch.h"

namespace nybble::nvidia::four_bit {

#ifndef SLOTS
#define SLOTS 2
#endif
#ifndef ACROSS
#define ACROSS (kBatch > 16 ? 2 : 1)
#endif
#ifndef GACROSS
#define GACROSS 4
#endif
#ifndef TURNS
#define TURNS (kBatch > 32 ? 1 : 2)
#endif
#ifndef RESIDENT
#define RESIDENT (kBatch > 16 ? 1 : 2)
#endif
constexpr int kPieceWeights = BlockedNibbles::kRun, kWarpOutputs = 64, kSlots = SLOTS;

// A work-group's warps stand kAcross side by side, and kDeep along the inputs. In a round, each
// takes kTurns times 32 inputs.
template <int kBatchRows, bool kIsTransposed> struct Tiling {
    static constexpr int kBatch = kBatchRows;
    static constexpr bool kTranspose = kIsTransposed;
    static constexpr int kAcross = kTranspose ? ACROSS : GACROSS, kDeep = kWarps / kAcross;
    static constexpr int kTurns = TURNS, kResidentGroups = RESIDENT;
    static constexpr int kOutputs = kAcross * kWarpOutputs, kInputs = kDeep * kTurns * 32;
    static constexpr int kRows = kTranspose ? kOutputs : kInputs;
    static constexpr int kPiecesInRow = (kTranspose ? kInputs : kOutputs) / kPieceWeights;
    // A work-item fetches one piece from each of so many neighbouring rows.
    static constexpr int kEach = kRows * kPiecesInRow / kItems;
};

template <class T, class Tiles> class Ring {
    static constexpr int kEach = Tiles::kEach, kPiecesInRow = Tiles::kPiecesInRow;
    static constexpr bool kTranspose = Tiles::kTranspose;

public:
    struct Memory {
        Quad pairs[256][8];  // the two levels of each byte, with a copy in every bank
        Piece codes[kSlots][Tiles::kRows * kPiecesInRow];
        T scales[2][kPiecesInRow][Tiles::kRows + 8];
        float nested_code[256];
    };

    // It takes the inputs up to `end`. Where a stored row is an output, the last work-items move back.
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

    void request_codes(int slot, int start) const {
        const Source from = source(start);
        const uint8_t* first = weights_.packed + ((int64_t{from.row} * columns_ + from.column) >> 1);
        unroll<kEach>([&](int i) {
            copy_piece(address(slot, row_ + i, piece_), first + int64_t{i} * (columns_ >> 1),
                       from.is_inside);
        });
        end_slot();
    }

    // Scales may be nested, so they wait in registers instead.
    void request_scales(int start) {
        const auto [row, column, is_inside] = source(start);
        if ((has_scales_ = is_inside)) weights_.fetch(row, column, columns_, stored_);
    }

    void deliver_scales(int buffer) {
        Pack<float, kEach> scales;
        unroll<kEach>([&](int i) { scales[i] = stored_[i].scale; });
        if (weights_.scales.nested())
            unroll<kEach>([&](int i) {
                scales[i] = memory_.nested_code[stored_[i].code] * scales[i] + nested_offset_;
            });
        if (!has_scales_) scales = {};
        Whole::store(memory_.scales[buffer][piece_], row_, narrow<T>(scales));
    }

    // Of 32 outputs and 32 inputs of the round, lane l gets the weights of outputs 4 (l / 4) + i
    // for the 8 inputs from 8 (l % 4) on.
    Pack<Piece, 4> decode(int slot, int buffer, int first_output, int first_input) const {
        const int lane = worker_.lane(), top = kTranspose ? first_output : first_input;
        const int piece = (kTranspose ? first_input : first_output) / kPieceWeights;
        const T* scales = memory_.scales[buffer][piece] + top;
        const uint32_t pairs = local_address(memory_.pairs) + 4 * lane;
        const auto scaled = [&](uint32_t word, int byte, uint32_t by) {
            return multiply_pairs<T>(look_up(word, byte, sizeof(Quad[8]), pairs), by);
        };
        Pack<Piece, 4> values;
        if constexpr (kTranspose) {
            const Piece words = load_fragments(address(slot, top + lane % 8 * 4 + lane / 8, piece));
            const auto own = Whole::load<4>(scales, lane / 4 * 4);
            unroll<16>([&](int i) {
                const auto twice = bit_cast<uint32_t>(Pack<T, 2>{{own[i / 4], own[i / 4]}});
                values[i / 4][i % 4] = scaled(words[i / 4], i % 4, twice);
            });
        } else {
            const int row = top + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
            const Piece words = load_transposed_fragments(address(slot, row, piece));
            const auto own = __builtin_bit_cast(Piece, Whole::load<8>(scales, lane % 4 * 8));
            unroll<4>([&](int pair) {
                // A half has four outputs of one input. After this, a byte has two inputs of one.
                const uint32_t swapped = (words[pair] ^ words[pair] >> 20) & 0x0f0f;
                const uint32_t word = words[pair] ^ swapped ^ swapped << 20;
                unroll<4>([&](int i) { values[i][pair] = scaled(word, i % 2 * 2 + i / 2, own[pair]); });
            });
        }
        return values;
    }

private:
    struct Source {
        int row, column;
        bool is_inside;
    };

    Source source(int start) const {
        const int input = start + (kTranspose ? piece_ * kPieceWeights : row_);
        return {kTranspose ? output_ : input, kTranspose ? input : output_, input < end_};
    }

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
    bool has_scales_ = false;
    BlockedNibbles::Stored stored_[kEach] = {};
};

}  // namespace nybble::nvidia::four_bit
