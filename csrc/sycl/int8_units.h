// What multiplies a tile of the int8 product: matrix units, or ordinary arithmetic.
//
// A work-group holds a panel of each operand in local memory, and each of its sub-groups computes
// one patch of the tile. Both kinds of unit read the same panels.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {

// sum + the dot product of two sets of four int8.
inline int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    unroll<4>([&](int i) { sum += int8_t(a >> 8 * i) * int8_t(b >> 8 * i); });
#endif
    return sum;
}

constexpr int kTileItems = 256, kPanelWords = 16;

// kRows rows of kPanelWords words of four int8, cut into slabs that are kSlabWords deep. A slab is
// row-major, so a fragment of a matrix unit is one unbroken stretch of it.
template <int kPanelRows, int kSlabWords> struct alignas(32) Panel {
    static constexpr int kRows = kPanelRows;
    // The padding puts the slabs of a row in different banks.
    static constexpr int kSlabPitch = kRows * kSlabWords + 8;

    uint32_t words[kPanelWords / kSlabWords * kSlabPitch];

    static int place(int row, int word) {
        return word / kSlabWords * kSlabPitch + row * kSlabWords + word % kSlabWords;
    }

    void store(int row, int word, const Pack<uint32_t, 4>& four) {
        if constexpr (kSlabWords % 4 == 0) {
            Whole::store(words, place(row, word), four);
        } else {
            unroll<4>([&](int i) { words[place(row, word + i)] = four[i]; });
        }
    }
};

// A fragment is kM x kN results over kK inputs, and a patch is kDown x kAcross fragments. Intel's
// units take b "packed": in slabs of one word.
template <int kLanesOfUnit, int M, int N, int K, int kFragmentsDown, bool kPacked> struct Tiling {
    static constexpr int kWidth = kLanesOfUnit, kM = M, kN = N, kK = K;
    static constexpr int kDown = kFragmentsDown, kAcross = 2;
    static constexpr bool kPackedB = kPacked;
    static constexpr int kPatchRows = kDown * kM, kPatchColumns = kAcross * kN;
    static constexpr int kColumns = 128, kPatchesAcross = kColumns / kPatchColumns;
    static constexpr int kRows = kTileItems / kWidth / kPatchesAcross * kPatchRows;

    struct Panels {
        Panel<kRows, kK / 4> a;
        Panel<kColumns, kPacked ? 1 : kK / 4> b;
    };
};

using NvidiaTiling = Tiling<32, 16, 16, 16, 4, false>;
// Data Center GPU Max, Arc B-series and Lunar Lake; Arc A-series.
using IntelTiling16 = Tiling<16, 8, 16, 32, 4, true>;
using IntelTiling8 = Tiling<8, 8, 8, 32, 4, true>;
// Half the patch, which fits the registers of the Intel GPUs that have no matrix units.
using SmallTiling = Tiling<16, 8, 16, 32, 2, true>;

template <class Tile> class PortableUnit {
public:
    using Shape = Tile;

    explicit PortableUnit(sycl::sub_group sub_group) : lane_(sub_group.get_local_linear_id()) {}

    // Adds the product of the patch that begins at `row` and `column` of the tile.
    void multiply(const typename Tile::Panels& panels, int row, int column) {
#pragma nounroll
        for (int word = 0; word < kPanelWords; ++word) {
            unroll<Tile::kPatchRows * kEach>([&](int i) {
                const int m = i / kEach, n = i % kEach * Tile::kWidth + lane_;
                sums_[i] = dot4(panels.a.words[panels.a.place(row + m, word)],
                                panels.b.words[panels.b.place(column + n, word)], sums_[i]);
            });
        }
    }

    // Calls store(row, column, sum) for each result of the patch.
    template <class Store> void finish(int32_t*, const Store& store) {
        unroll<Tile::kPatchRows * kEach>(
            [&](int i) { store(i / kEach, i % kEach * Tile::kWidth + lane_, sums_[i]); });
    }

private:
    static constexpr int kEach = Tile::kPatchColumns / Tile::kWidth;

    int lane_;
    int32_t sums_[Tile::kPatchRows * kEach] = {};
};

namespace matrix = sycl::ext::oneapi::experimental::matrix;

template <class Tile> class MatrixUnit {
public:
    using Shape = Tile;

    explicit MatrixUnit(sycl::sub_group sub_group) : sub_group_(sub_group) {
        unroll<kFragments>([&](int i) { matrix::joint_matrix_fill(sub_group_, sums_[i], 0); });
    }

    void multiply(const typename Tile::Panels& panels, int row, int column) {
        constexpr int kStrideOfB = Tile::kPackedB ? 4 * decltype(panels.b)::kSlabPitch : Tile::kK;
#pragma unroll
        for (int word = 0; word < kPanelWords; word += Tile::kK / 4) {
            FragmentOfB b[Tile::kAcross];
            unroll<Tile::kAcross>(
                [&](int n) { load<kStrideOfB>(b[n], panels.b, column + n * Tile::kN, word); });
            unroll<Tile::kDown>([&](int m) {
                FragmentOfA a;
                load<Tile::kK>(a, panels.a, row + m * Tile::kM, word);
                unroll<Tile::kAcross>([&](int n) {
                    Sums& sums = sums_[m * Tile::kAcross + n];
                    matrix::joint_matrix_mad(sub_group_, sums, a, b[n], sums);
                });
            });
        }
    }

    // Which lane holds which result is unspecified, so they pass through `staging`: local memory
    // of this sub-group's own for one fragment.
    template <class Store> void finish(int32_t* staging, const Store& store) {
        unroll<kFragments>([&](int i) {
            matrix::joint_matrix_store(sub_group_, sums_[i], in_local_memory(staging), Tile::kN,
                                       matrix::layout::row_major);
            sycl::group_barrier(sub_group_);
#pragma unroll
            for (int first = 0; first < Tile::kM * Tile::kN; first += Tile::kWidth) {
                const int at = first + int(sub_group_.get_local_linear_id());
                store(i / Tile::kAcross * Tile::kM + at / Tile::kN,
                      i % Tile::kAcross * Tile::kN + at % Tile::kN, staging[at]);
            }
            sycl::group_barrier(sub_group_);
        });
    }

private:
    static constexpr int kFragments = Tile::kDown * Tile::kAcross;
    static constexpr auto kLayoutOfB =
        Tile::kPackedB ? matrix::layout::ext_intel_packed : matrix::layout::col_major;

    using FragmentOfA = matrix::joint_matrix<sycl::sub_group, int8_t, matrix::use::a, Tile::kM,
                                             Tile::kK, matrix::layout::row_major>;
    using FragmentOfB = matrix::joint_matrix<sycl::sub_group, int8_t, matrix::use::b, Tile::kK,
                                             Tile::kN, kLayoutOfB>;
    using Sums = matrix::joint_matrix<sycl::sub_group, int32_t, matrix::use::accumulator, Tile::kM,
                                      Tile::kN>;

    template <class T> static auto in_local_memory(T* data) {
        // address_space_cast checks the pointer, which on NVIDIA GPUs is a call for each fragment.
        using Pointer = sycl::decorated_local_ptr<T>;
        return Pointer((typename Pointer::pointer)data);
    }

    template <int kStride, class Fragment, class Operand>
    void load(Fragment& fragment, const Operand& panel, int row, int word) const {
        const auto* bytes = reinterpret_cast<const int8_t*>(panel.words + panel.place(row, word));
        matrix::joint_matrix_load(sub_group_, fragment, in_local_memory(bytes), kStride);
    }

    sycl::sub_group sub_group_;
    Sums sums_[kFragments];
};

}  // namespace nybble
