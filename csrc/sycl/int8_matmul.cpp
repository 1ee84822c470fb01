// out = a * transposed b in int32, exactly.
#include "sycl/int8.h"
#include "sycl/int8_units.h"

namespace nybble {
namespace {

constexpr int kLaneWords = std::max(Shape::kNarrowBytes / 4, 1), kLaneBytes = 4 * kLaneWords;

template <int kBatch>
void narrow_int8(sycl::queue& queue, const int8_t* a, const int8_t* b, const ProductSizes& sizes,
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

// There are two sets of panels: the next is fetched while the current one is multiplied.
template <class Unit>
void tiled_int8(sycl::queue& queue, const int8_t* a, const int8_t* b, int64_t matrices,
                const ProductSizes& sizes, int64_t stride, int32_t* out) {
    using Tile = typename Unit::Shape;
    union Memory {
        typename Tile::Panels panels[2];
        int32_t staging[kTileItems / Tile::kWidth][Tile::kM * Tile::kN];
    };
    const int64_t batch = sizes.batch, inputs = sizes.inputs, outputs = sizes.outputs;
    const int64_t down = ceil_div(batch, Tile::kRows), across = ceil_div(outputs, Tile::kColumns);
    const bool aligned = (inputs | stride) % 16 == 0 && is_aligned<16>(a) && is_aligned<16>(b);

    const auto body = [=](WorkerOf<kTileItems, Tile::kWidth> worker) {
        Memory& memory = worker.template local<Memory>();
        const int64_t index = worker.group_index(), matrix = index / (down * across);
        const int64_t first_row = index % down * Tile::kRows;
        const int64_t first_column = index / down % across * Tile::kColumns;
        const int row = worker.local_sub_group() / Tile::kPatchesAcross * Tile::kPatchRows;
        const int column = worker.local_sub_group() % Tile::kPatchesAcross * Tile::kPatchColumns;
        PanelShare<Tile::kRows> of_a(a + matrix * batch * stride, first_row, batch, stride,
                                     worker.local_index());
        PanelShare<Tile::kColumns> of_b(b + matrix * outputs * stride, first_column, outputs,
                                        stride, worker.local_index());

        Unit unit(worker.sub_group());
        constexpr int kDepth = 4 * kPanelWords;
        int current = 0;
#pragma nounroll
        for (int64_t next = 0; next < inputs + kDepth; next += kDepth, current ^= 1) {
            if (next < inputs) {
                of_a.fetch(next, inputs, aligned);
                of_b.fetch(next, inputs, aligned);
            }
            if (next > 0) unit.multiply(memory.panels[current], row, column);
            if (next < inputs) {
                of_a.deliver(memory.panels[current ^ 1].a);
                of_b.deliver(memory.panels[current ^ 1].b);
            }
            worker.barrier();
        }

        const int64_t top = first_row + row, left = first_column + column;
        int32_t* patch = out + (matrix * batch + top) * outputs + left;
        unit.finish(memory.staging[worker.local_sub_group()], [&](int m, int n, int32_t sum) {
            if (m < batch - top && n < outputs - left) patch[m * outputs + n] = sum;
        });
    };
    launch<kTileItems, Tile::kWidth, 512>(queue, matrices * down * across, body);
}

template <class Target> auto tiled_int8_for(const sycl::device& device) {
    const int columns = matrix_unit_columns(device);
    if constexpr (std::is_same_v<Target, NvidiaShape>) {
        return columns ? tiled_int8<MatrixUnit<NvidiaTiling>>
                       : tiled_int8<PortableUnit<NvidiaTiling>>;
    } else {
        if constexpr (std::is_same_v<Target, IntelShape>) {
            if (columns == 16) return tiled_int8<MatrixUnit<IntelTiling16>>;
            if (columns == 8) return tiled_int8<MatrixUnit<IntelTiling8>>;
        }
        return tiled_int8<PortableUnit<SmallTiling>>;
    }
}

}  // namespace

void int8_matmul(sycl::queue& queue, const int8_t* a, const int8_t* b, int64_t matrices,
                 const ProductSizes& sizes, int64_t stride, int32_t* out) {
    if (matrices == 1 && stride == sizes.inputs && sizes.is_narrow() &&
        sizes.inputs % kLaneBytes == 0 && is_aligned<kLaneBytes>(a) && is_aligned<kLaneBytes>(b))
        with_batch_tile(sizes.batch,
                        [&](auto rows) { narrow_int8<rows>(queue, a, b, sizes, out); });
    else
        tiled_int8_for<Shape>(queue.get_device())(queue, a, b, matrices, sizes, stride, out);
}

}  // namespace nybble

int nybble_int8_matmul(int64_t context, const int8_t* a, const int8_t* b, int64_t matrices,
                       int64_t batch, int64_t inputs, int64_t outputs, int32_t* out) {
    return nybble::on_queue(context, [&](sycl::queue& queue) {
        nybble::int8_matmul(queue, a, b, matrices, {batch, inputs, outputs}, inputs, out);
    });
}
