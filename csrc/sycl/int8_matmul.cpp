// out = a * transposed b in int32, exactly.
#include "sycl/nvidia/int8_matmul.h"
#include "sycl/int8.h"
#include "sycl/patch.h"

namespace nybble {
namespace {

constexpr int kLaneWords = Shape::kNarrowBytes / 4, kLaneBytes = 4 * kLaneWords;

template <int kBatch>
void narrow_int8(const Queue& queue, const int8_t* a, const int8_t* b, const ProductSizes& sizes,
                 int32_t* out) {
    const auto make_step = [=](const Worker& worker) {
        return [&, lane = worker.lane()](NarrowTile<int32_t, kBatch>& tile, int start) {
            if (start + lane * kLaneBytes >= sizes.inputs) return;
            const auto load = [&](const int8_t* row) {
                return Whole::load<kLaneWords>(reinterpret_cast<const uint32_t*>(row + start),
                                               lane * kLaneWords);
            };
            unroll<kNarrowRows * kBatch>([&](int i) {
                const int r = i / kBatch, x_row = i % kBatch;
                const auto weights = load(b + tile.weight_rows[r]);
                const auto inputs = load(a + tile.x_rows[x_row]);
                unroll<kLaneWords>([&](int word) {
                    tile.sums[r][x_row] = dot4(weights[word], inputs[word], tile.sums[r][x_row]);
                });
            });
        };
    };
    launch_narrow<int32_t, kBatch, kLaneBytes * kLanes>(
        queue, sizes, make_step,
        [=](int x_row, int output, int32_t sum) { out[x_row * sizes.outputs + output] = sum; });
}

constexpr int kTileItems = 256, kPanelWords = 16;

// A work-item's share of a panel on its way from a matrix to local memory, in pieces of 16 bytes.
template <int kRows> class PanelShare {
public:
    // Rows past the last repeat it.
    PanelShare(const int8_t* matrix, int64_t first_row, int64_t rows, int64_t stride, int item)
        : row_(item / kPiecesInRow), word_(item % kPiecesInRow * 4) {
        unroll<kPieces>([&](int i) {
            sources_[i] = matrix + std::min(first_row + row_ + i * kRowsAtOnce, rows - 1) * stride;
        });
    }

    void fetch(int64_t start, int64_t inputs, bool aligned) {
        const int64_t at = start + 4 * word_;
        const int bytes = int(std::clamp<int64_t>(inputs - at, 0, sizeof(Piece)));
        if (aligned) {
            unroll<kPieces>([&](int i) {
                const auto* words = reinterpret_cast<const uint32_t*>(sources_[i] + at);
                pieces_[i] = bytes ? Whole::load<4>(words, 0) : Piece{};
            });
        } else {
            unroll<kPieces>([&](int i) { pieces_[i] = gather(sources_[i] + at, bytes); });
        }
    }

    void fetch_whole(int64_t start) {
        unroll<kPieces>([&](int i) {
            pieces_[i] =
                Whole::load<4>(reinterpret_cast<const uint32_t*>(sources_[i] + start), word_);
        });
    }

    template <class Operand> void deliver(Operand& panel) const {
        unroll<kPieces>([&](int i) { panel.store(row_ + i * kRowsAtOnce, word_, pieces_[i]); });
    }

private:
    using Piece = Pack<uint32_t, 4>;
    static constexpr int kPiecesInRow = kPanelWords / 4, kRowsAtOnce = kTileItems / kPiecesInRow;
    static constexpr int kPieces = kRows / kRowsAtOnce;

    // A word a turn: more loads in flight would take registers from the aligned path too.
    static Piece gather(const int8_t* source, int bytes) {
        Piece piece{};
#pragma nounroll
        for (int at = 0; at < int{sizeof(Piece)}; at += 4)
            piece = {{piece[1], piece[2], piece[3],
                      bit_cast<uint32_t>(Partial::load<4>(source, at, bytes))}};
        return piece;
    }

    int row_, word_;
    const int8_t* sources_[kPieces];
    Piece pieces_[kPieces];
};

// While one set of panels is multiplied, the next is written, and a third is on its way.
template <class Units, int kDown = 4, int kAcross = 2>
void tiled_int8(const Queue& queue, const int8_t* a, const int8_t* b, int64_t matrices,
                const ProductSizes& sizes, int64_t stride, int32_t* out) {
    constexpr int kTileColumns = 64 * kAcross, kM = Units::kM, kN = Units::kN;
    constexpr int kPatches = kTileItems / Units::kWidth;
    constexpr int kPatchesAcross = kTileColumns / (kAcross * kN);
    constexpr int kTileRows = kPatches / kPatchesAcross * kDown * kM;
    struct Panels {
        PanelOfA<Units, kTileRows, kPanelWords> a;
        PanelOfB<Units, kTileColumns, kPanelWords> b;
    };
    union Memory {
        Panels panels[2];
        alignas(32) int32_t staging[kPatches][kM * kN];
    };
    const int64_t batch = sizes.batch, inputs = sizes.inputs, outputs = sizes.outputs;
    const int64_t down = ceil_div(batch, kTileRows), across = ceil_div(outputs, kTileColumns);
    const bool aligned = (inputs | stride) % 16 == 0 && is_aligned<16>(a) && is_aligned<16>(b);
    const bool is_out_aligned = outputs % 4 == 0 && is_aligned<4>(out);

    const auto body = [=](WorkerOf<kTileItems, Units::kWidth> worker) {
        Memory& memory = worker.template local<Memory>();
        const int64_t index = worker.group_index(), matrix = index / (down * across);
        const int64_t first_row = index % down * kTileRows;
        const int64_t first_column = index / down % across * kTileColumns;
        const int row = worker.local_sub_group() / kPatchesAcross * kDown * kM;
        const int column = worker.local_sub_group() % kPatchesAcross * kAcross * kN;
        PanelShare<kTileRows> of_a(a + matrix * batch * stride, first_row, batch, stride,
                                   worker.local_index());
        PanelShare<kTileColumns> of_b(b + matrix * outputs * stride, first_column, outputs, stride,
                                      worker.local_index());

        Patch<Units, kDown, kAcross> patch(worker.sub_group(), row, column);
        constexpr int kDepth = 4 * kPanelWords;
        const auto fetch = [&](int64_t start) {
            if (aligned && start + kDepth <= inputs)
                of_a.fetch_whole(start), of_b.fetch_whole(start);
            else
                of_a.fetch(start, inputs, aligned), of_b.fetch(start, inputs, aligned);
        };
        const auto deliver = [&](Panels& panels) {
            of_a.deliver(panels.a), of_b.deliver(panels.b);
        };
        fetch(0), deliver(memory.panels[0]), fetch(kDepth);
        worker.barrier();
        int current = 0;
#pragma nounroll
        for (int64_t start = 0; start < inputs; start += kDepth, current ^= 1) {
            deliver(memory.panels[current ^ 1]);
            fetch(start + 2 * kDepth);
            patch.template multiply<kPanelWords>(memory.panels[current].a,
                                                 memory.panels[current].b);
            worker.barrier();
        }

        const int64_t top = first_row + row, left = first_column + column;
        const int rows = int(std::min<int64_t>(batch - top, kDown * kM));
        const int columns = int(std::min<int64_t>(outputs - left, kAcross * kN));
        int32_t* corner = out + (matrix * batch + top) * outputs + left;
        int32_t* staging = memory.staging[worker.local_sub_group()];
        unroll<kDown * kAcross>([&](int i) {
            patch.store(i / kAcross, i % kAcross, staging, kN);
            sycl::group_barrier(worker.sub_group());
#pragma nounroll
            for (int at = 4 * worker.lane(); at < kM * kN; at += 4 * Units::kWidth) {
                const int m = i / kAcross * kM + at / kN, n = i % kAcross * kN + at % kN;
                if (m >= rows || n >= columns) continue;
                with_access(is_out_aligned, [&](auto access) {
                    access.store(corner + m * outputs, n, Whole::load<4>(staging, at), columns);
                });
            }
            sycl::group_barrier(worker.sub_group());
        });
    };
    launch<kTileItems, Units::kWidth, kTileItems>(queue, matrices * down * across, body);
}

}  // namespace

void int8_matmul(const Queue& queue, const int8_t* a, const int8_t* b, int64_t matrices,
                 const ProductSizes& sizes, int64_t stride, int32_t* out) {
    if (matrices == 1 && stride == sizes.inputs && sizes.is_narrow() &&
        sizes.inputs % kLaneBytes == 0 && is_aligned<kLaneBytes>(a) && is_aligned<kLaneBytes>(b))
        return with_batch_tile(sizes.batch,
                               [&](auto rows) { narrow_int8<rows>(queue, a, b, sizes, out); });
    if (nvidia::int8::try_multiply(queue, a, b, matrices, sizes, stride, out)) return;
    const auto on_units = [&](auto units) {
        tiled_int8<decltype(units)>(queue, a, b, matrices, sizes, stride, out);
    };
    if (with_matrix_units<int8_t>(queue, on_units)) return;
    // A quarter of a patch fits the registers of the Intel GPUs that have no matrix units.
    constexpr int kDown = kLanes == 16 ? 2 : 4, kAcross = std::is_same_v<Shape, IntelShape> ? 1 : 2;
    using Plain =
        std::conditional_t<kLanes == 16, IntelFragments<int8_t, 16>, NvidiaFragments<int8_t>>;
    tiled_int8<TwinMatrices<Plain>, kDown, kAcross>(queue, a, b, matrices, sizes, stride, out);
}

}  // namespace nybble

int nybble_int8_matmul(int64_t context, const int8_t* a, const int8_t* b, int64_t matrices,
                       int64_t batch, int64_t inputs, int64_t outputs, int32_t* out) {
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::int8_matmul(queue, a, b, matrices, {batch, inputs, outputs}, inputs, out);
    });
}
