// Instructions of NVIDIA's GPUs that SYCL does not offer.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
#define NYBBLE_PTX(...) asm volatile(__VA_ARGS__)
#define NYBBLE_PURE_PTX(...) asm(__VA_ARGS__)
#else
#define NYBBLE_PTX(...)  // compiled for other devices too, but never launched there
#define NYBBLE_PURE_PTX(...)
#endif

namespace nybble::nvidia {

// 16 bytes: what a lane copies at a time, and its part of a left operand.
using Piece = Pack<uint32_t, 4>;

inline uint32_t local_address(const void* data) {
    using Local = sycl::decorated_local_ptr<const uint32_t>::pointer;
    return uint32_t(uintptr_t((Local) static_cast<const uint32_t*>(data)));
}

// Starts a copy to local memory. Unless `is_inside`, it reads nothing and writes zeros.
inline void copy_piece(uint32_t to, const void* from, bool is_inside) {
    NYBBLE_PTX("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" : : "r"(to), "l"(from),
               "r"(is_inside ? 16 : 0) : "memory");
}

// The work-item's copies since the last call fill one slot of a ring.
inline void end_slot() { NYBBLE_PTX("cp.async.commit_group;" : : : "memory"); }

template <int kNewest> void await_all_slots_but() {
    NYBBLE_PTX("cp.async.wait_group %0;" : : "n"(kNewest) : "memory");
}

// Lane l names a piece. Word i of the result is word l % 4 of the piece that lane 8 i + l / 4
// named.
inline Piece load_fragments(uint32_t piece) {
    Piece words{};
    NYBBLE_PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
               "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(piece) : "memory");
    return words;
}

// Here it is halfword l / 4 of the pieces that lane 8 i + 2 (l % 4) and the next one named.
inline Piece load_transposed_fragments(uint32_t piece) {
    Piece words{};
    NYBBLE_PTX(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]),
        "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(piece) : "memory");
    return words;
}

// Indexes a table in local memory by a byte of `word`. The dot product picks, scales and adds.
inline uint32_t look_up(uint32_t word, int byte, uint32_t stride, uint32_t first) {
    NYBBLE_PURE_PTX("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(first) : "r"(word),
                    "r"(stride << 8 * byte));
    return *(sycl::decorated_local_ptr<const uint32_t>::pointer)uintptr_t{first};
}

template <class T> uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    if constexpr (std::is_same_v<T, Half>) {
        NYBBLE_PURE_PTX("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
        NYBBLE_PURE_PTX("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
    }
    return a;
}

// Adds the product of 16 rows and 8 columns, each 32 bytes deep. Lane l has the sums of columns
// 2 (l % 4) and the next, in row l / 4 and then 8 rows below.
template <class T, class Sum>
void add_product(Pack<Sum, 4>& sums, const Piece& a, uint32_t b0, uint32_t b1) {
#define NYBBLE_MMA(kind, sum)                                                                      \
    NYBBLE_PURE_PTX("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "     \
                    "{%0, %1, %2, %3};" : sum(sums[0]),                                            \
                    sum(sums[1]), sum(sums[2]), sum(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]),    \
                    "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, int8_t>) {
        NYBBLE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    } else if constexpr (std::is_same_v<T, Half>) {
        NYBBLE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    } else {
        NYBBLE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    }
#undef NYBBLE_MMA
}

}  // namespace nybble::nvidia
