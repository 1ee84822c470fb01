// Matrix layouts. The tiled ones store strips of 32 columns, and permute the places within a strip.
#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {
namespace {

struct Layout {
    NybbleOrder order;
    int64_t rows, columns;  // with the padding

    int64_t place(int64_t row, int64_t column) const {
        if (order == NYBBLE_ROW) return row * columns + column;
        if (order == NYBBLE_COL) return column * rows + row;
        const int64_t strip = (column >> 5) * rows * 32;
        const int c = int(column & 31), r = int(row & 31);
        if (order == NYBBLE_COL32) return strip + row * 32 + c;
        // Tiles of 8 rows: the even rows, then the odd ones, each in blocks of 4 x 4.
        if (order == NYBBLE_COL_TURING)
            return strip + (row >> 3) * 256 + (r & 1) * 128 + c / 4 * 16 + (r & 6) * 2 + c % 4;
        // Tiles of 32 rows, in the order 0 1 8 9 16 17 24 25 2 3 ...
        return strip + (row >> 5) * 1024 + ((r & 6) * 4 + r / 8 * 2 + (r & 1)) * 32 + c;
    }
};

// Copies elements whose size is known only when the kernel runs.
struct ElementCopier {
    const void* source;
    void* target;
    int size;

    // A negative `from` stands for zero.
    void operator()(int64_t from, int64_t to) const {
        if (size == 1) return copy<uint8_t>(from, to);
        if (size == 2) return copy<uint16_t>(from, to);
        if (size == 4) return copy<uint32_t>(from, to);
        if (size == 8) return copy<uint64_t>(from, to);
        copy<Pack<uint64_t, 2>>(from, to);
    }

    template <class T> void copy(int64_t from, int64_t to) const {
        static_cast<T*>(target)[to] = from < 0 ? T{} : static_cast<const T*>(source)[from];
    }
};

}  // namespace
}  // namespace nybble

int nybble_to_layout(int64_t context, const void* matrix, int64_t element_size, int64_t rows,
                     int64_t columns, NybbleOrder order, int64_t buffer_rows,
                     int64_t buffer_columns, void* buffer) {
    const nybble::Layout layout{order, buffer_rows, buffer_columns};
    const nybble::ElementCopier copy{matrix, buffer, int(element_size)};
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::for_each_cell(queue, buffer_rows, buffer_columns, [=](int64_t row, int64_t column) {
            const bool inside = row < rows && column < columns;
            copy(inside ? row * columns + column : -1, layout.place(row, column));
        });
    });
}

int nybble_from_layout(int64_t context, const void* buffer, int64_t element_size, NybbleOrder order,
                       int64_t buffer_rows, int64_t buffer_columns, const int64_t* indices,
                       int64_t rows, int64_t columns, void* matrix) {
    const nybble::Layout layout{order, buffer_rows, buffer_columns};
    const nybble::ElementCopier copy{buffer, matrix, int(element_size)};
    return nybble::on_queue(context, [&](const nybble::Queue& queue) {
        nybble::for_each_cell(queue, rows, columns, [=](int64_t row, int64_t column) {
            const int64_t stored = indices ? indices[column] : column;
            const bool inside = 0 <= stored && stored < layout.columns;
            copy(inside ? layout.place(row, stored) : -1, row * columns + column);
        });
    });
}
