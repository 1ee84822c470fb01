// int8 fragments on NVIDIA's tensor cores, 32 inputs deep. joint_matrix offers only 16 there, at
// which they run at half their rate.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
#define NYBBLE_PTX(...) asm volatile(__VA_ARGS__)
#else
#define NYBBLE_PTX(...)  // compiled for other devices too, but never launched there
#endif

namespace nybble {

// The interface is that of JointMatrices.
template <class F> struct NvidiaInt8Matrices : F {
    static_assert(F::kM == 16 && F::kN == 16 && F::kK == 32);
    static constexpr bool kIsTwin = false;

    // Of the first 16 inputs, lines 0 to 7 and then 8 to 15; and the same of the other 16.
    using A = Pack<uint32_t, 4>;
    using B = A;
    // For each half of the columns, two neighbours in row lane / 4, and the two 8 rows below.
    using Sums = Pack<int32_t, 8>;

    static void clear(sycl::sub_group, Sums& sums) { sums = {}; }

    static void load(sycl::sub_group lanes, A& parts, const uint32_t* words, int stride) {
        const int lane = int(lanes.get_local_linear_id());
        using Local = sycl::decorated_local_ptr<const uint32_t>::pointer;
        [[maybe_unused]] const auto line =
            uint32_t(uintptr_t((Local)words)) + lane % 16 * stride + lane / 16 * 16;
        NYBBLE_PTX(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(parts[0]),
            "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(line) : "memory");
    }

    static void add_product(sycl::sub_group, Sums& sums, const A& a, const B& b) {
        unroll<2>([&](int half) {
            NYBBLE_PTX("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                       "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+r"(
                           sums[4 * half]),
                       "+r"(sums[4 * half + 1]), "+r"(sums[4 * half + 2]),
                       "+r"(sums[4 * half + 3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                       "r"(b[half]), "r"(b[half + 2]));
        });
    }

    static void store(sycl::sub_group lanes, Sums& sums, int32_t* rows, int stride) {
        const int lane = int(lanes.get_local_linear_id());
        unroll<8>([&](int i) {
            rows[(lane / 4 + i / 2 % 2 * 8) * stride + i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i];
        });
    }
};

}  // namespace nybble
