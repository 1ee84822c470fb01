// The int8 product on NVIDIA's tensor cores, for rows that are aligned to 16 bytes.
//
// A work-group sums 256 x 128 results, and each of its warps 64 x 64. Both matrices stream through
// a ring in local memory. A warp loads its next fragments while it multiplies the last.
#pragma once

#include "sycl/narrow.h"
#include "sycl/nvidia/instructions.h"
#include "sycl/nvidia/launch.h"

namespace nybble::nvidia::int8 {

constexpr int kTileRows = 256, kTileColumns = 128, kSide = 64, kDepth = 64, kSlots = 4;
constexpr int kPiecesInRow = kDepth / sizeof(Piece), kTurns = kDepth / 32;

// One matrix's way through the ring. A slot has kRows rows of it, kDepth deep.
template <int kRows, bool kIsLeft> class Stream {
public:
    using Slot = Piece[kRows * kPiecesInRow];

    // Rows past the last repeat it. The warp multiplies those from `warps_row` on.
    Stream(const Worker& worker, Slot* slots, const int8_t* matrix, int64_t first_row, int64_t rows,
           int64_t stride, int warps_row) {
        const int row = worker.local_index() / kPiecesInRow;
        const int piece = worker.local_index() % kPiecesInRow, lane = worker.lane();
        offset_ = piece * sizeof(Piece), to_ = local_address(slots) + place(row, piece);
        unroll<kCopies>([&](int i) {
            sources_[i] =
                matrix + std::min(first_row + row + i * kRowsAtOnce, rows - 1) * stride + offset_;
        });
        // The right operand's rows are dealt out so that a lane sums four neighbouring columns.
        const int own = kIsLeft ? lane % 16 : lane % 8 / 2 * 4 + lane / 16 * 2 + lane % 2;
        unroll<kTurns>([&](int turn) {
            from_[turn] = local_address(slots) +
                          place(warps_row + own, 2 * turn + (kIsLeft ? lane / 16 : lane / 8 % 2));
        });
    }

    // Starts to copy the next inputs, of which `left` remain.
    void request(int slot, int left) {
        unroll<kCopies>([&](int i) {
            copy_piece(to_ + slot * sizeof(Slot) + i * kRowsAtOnce * kDepth, sources_[i],
                       offset_ < left);
            sources_[i] += kDepth;
        });
    }

    Pack<Piece, kSide / 16> fragments(int slot, int turn) const {
        Pack<Piece, kSide / 16> found;
        unroll<kSide / 16>([&](int i) {
            found[i] = load_fragments(from_[turn] + slot * sizeof(Slot) + i * 16 * kDepth);
        });
        return found;
    }

private:
    static constexpr int kRowsAtOnce = kItems / kPiecesInRow, kCopies = kRows / kRowsAtOnce;

    // A row's pieces trade places, so that the eight rows of a fragment lie in different banks.
    static int place(unsigned row, unsigned piece) {
        const unsigned among_eight = kIsLeft ? row % 8 : row / 4 % 4 * 2 + row % 2;
        return row * kDepth + (piece ^ among_eight * kPiecesInRow / 8) * sizeof(Piece);
    }

    const int8_t* sources_[kCopies];
    int offset_;
    uint32_t to_, from_[kTurns];
};

using Left = Stream<kTileRows, true>;
using Right = Stream<kTileColumns, false>;

struct Ring {
    Left::Slot a[kSlots];
    Right::Slot b[kSlots];
};

template <class Target>
void multiply(const Queue& queue, const int8_t* a, const int8_t* b, int64_t matrices,
              const ProductSizes& sizes, int64_t stride, int32_t* out) {
    const int64_t batch = sizes.batch, outputs = sizes.outputs;
    const int64_t down = ceil_div(batch, kTileRows), across = ceil_div(outputs, kTileColumns);
    const int inputs = int(sizes.inputs);
    const bool is_out_aligned = outputs % 4 == 0 && is_aligned<4>(out);

    launch<Ring, 1>(queue, matrices * down * across, [=](Worker worker, Ring& ring) {
        const int64_t index = worker.group_index(), matrix = index / (down * across);
        const int64_t first_row = index % down * kTileRows;
        const int64_t first_column = index / down % across * kTileColumns;
        const int row = worker.local_sub_group() / 2 * kSide;
        const int column = worker.local_sub_group() % 2 * kSide;
        Left left(worker, ring.a, a + matrix * batch * stride, first_row, batch, stride, row);
        Right right(worker, ring.b, b + matrix * outputs * stride, first_column, outputs, stride,
                    column);
        const auto request = [&](int slot, int start) {
            left.request(slot, inputs - start), right.request(slot, inputs - start), end_slot();
        };
        const auto await_slot = [&] { await_all_slots_but<kSlots - 2>(), worker.barrier(); };

        unroll<kSlots - 1>([&](int slot) { request(slot, slot * kDepth); });
        await_slot();
        auto next_a = left.fragments(0, 0), next_b = right.fragments(0, 0);
        Pack<int32_t, 4> sums[kSide / 16][kSide / 8] = {};
#pragma nounroll
        for (int start = 0, slot = 0, spent = kSlots - 1; start < inputs; start += kDepth) {
            unroll<kTurns>([&](int turn) {
                const auto of_a = next_a, of_b = next_b;
                const int next = (turn + 1) % kTurns;
                if (next == 0) await_slot(), spent = slot, slot = slot + 1 == kSlots ? 0 : slot + 1;
                next_a = left.fragments(slot, next), next_b = right.fragments(slot, next);
                if (turn == 0) request(spent, start + (kSlots - 1) * kDepth);
                unroll<kSide / 16 * kSide / 8>([&](int i) {
                    const int m = i / (kSide / 8), n = i % (kSide / 8);
                    add_product<int8_t>(sums[m][n], of_a[m], of_b[n / 2][n % 2 * 2],
                                        of_b[n / 2][n % 2 * 2 + 1]);
                });
            });
        }
        await_all_slots_but<0>();

        const int64_t top = first_row + row + worker.lane() / 4;
        const int64_t own_column = first_column + column + worker.lane() % 4 * 4;
        const int rows = int(std::min<int64_t>(batch - top, kSide));
        const int columns = int(std::min<int64_t>(outputs - own_column, kSide));
        int32_t* corner = out + (matrix * batch + top) * outputs + own_column;
        with_access(is_out_aligned, [&](auto access) {
            unroll<kSide / 8 * kSide / 16>([&](int i) {
                const int m = i / (kSide / 16), n = i % (kSide / 16), at = m % 2 * 2;
                const auto &low = sums[m / 2][2 * n], &high = sums[m / 2][2 * n + 1];
                if (8 * m < rows && 16 * n < columns)
                    access.store(corner + 8 * m * outputs, 16 * n,
                                 Pack<int32_t, 4>{{low[at], low[at + 1], high[at], high[at + 1]}},
                                 columns);
            });
        });
    });
}

// Returns false if this is not such a GPU, or not such a product.
template <class Target = Shape>
bool try_multiply(const Queue& queue, const int8_t* a, const int8_t* b, int64_t matrices,
                  const ProductSizes& sizes, int64_t stride, int32_t* out) {
    if constexpr (std::is_same_v<Target, NvidiaShape>) {
        if (has_tensor_cores(queue) && (sizes.inputs | stride) % 16 == 0 &&
            sizes.inputs < 1 << 30 && is_aligned<16>(a) && is_aligned<16>(b))
            return multiply<Target>(queue, a, b, matrices, sizes, stride, out), true;
    }
    return false;
}

}  // namespace nybble::nvidia::int8
