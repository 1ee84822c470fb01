// Instructions of NVIDIA's GPUs that SYCL does not offer.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
#define NYBBLE_PTX(...) asm(__VA_ARGS__)
#else
#define NYBBLE_PTX(...)  // compiled for other devices too, but never launched there
#endif

namespace nybble {

inline uint32_t local_address(const void* data) {
    using Local = sycl::decorated_local_ptr<const uint32_t>::pointer;
    return uint32_t(uintptr_t((Local) static_cast<const uint32_t*>(data)));
}

// Indexes a table in local memory by a byte of `word`. The dot product picks, scales and adds.
inline uint32_t look_up(uint32_t word, int byte, uint32_t stride, uint32_t first) {
    NYBBLE_PTX("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(first) : "r"(word), "r"(stride << 8 * byte));
    return *(sycl::decorated_local_ptr<const uint32_t>::pointer)uintptr_t{first};
}

template <class T> uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    if constexpr (std::is_same_v<T, Half>) {
        NYBBLE_PTX("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
        NYBBLE_PTX("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
    }
    return a;
}

// Adds the product of 16 rows and 8 columns, each 32 bytes deep.
template <class T, class Sum>
void add_product(Pack<Sum, 4>& sums, const Pack<uint32_t, 4>& a, uint32_t b0, uint32_t b1) {
#define NYBBLE_MMA(kind, sum)                                                                      \
    NYBBLE_PTX("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "          \
               "{%0, %1, %2, %3};" : sum(sums[0]),                                                 \
               sum(sums[1]), sum(sums[2]), sum(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]),         \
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

// int8 fragments that are 32 inputs deep. joint_matrix offers only 16, at which the tensor cores
// run at half their rate. The interface is that of JointMatrices.
template <class F> struct NvidiaInt8Matrices : F {
    static_assert(F::kM == 16 && F::kN == 16 && F::kK == 32);
    static constexpr bool kIsTwin = false, kLoadsPieces = true;

    // Four pieces of eight lines and 16 inputs. a has them down and then along, and b the other
    // way.
    struct A : Pack<uint32_t, 4> {};
    struct B : Pack<uint32_t, 4> {};
    // For each half of the columns, two neighbours in row lane / 4, and the two 8 rows below.
    using Sums = Pack<Pack<int32_t, 4>, 2>;

    static void clear(sycl::sub_group, Sums& sums) { sums = {}; }

    template <class Fragment, class Panel>
    static void load(sycl::sub_group lanes, Fragment& parts, const Panel& panel, int line,
                     int word) {
        const unsigned lane = lanes.get_local_linear_id(), low = lane / 8 % 2, high = lane / 16;
        const auto [down, along] =
            std::is_same_v<Fragment, A> ? std::pair(low, high) : std::pair(high, low);
        const int place =
            line * Panel::kStride + panel.place(lane % 8 + 8 * down, word + 4 * along);
        [[maybe_unused]] const uint32_t piece = local_address(panel.words) + 4 * place;
        NYBBLE_PTX(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(parts[0]),
            "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(piece) : "memory");
    }

    static void add_product(sycl::sub_group, Sums& sums, const A& a, const B& b) {
        unroll<2>([&](int half) {
            nybble::add_product<int8_t>(sums[half], a, b[2 * half], b[2 * half + 1]);
        });
    }

    static void store(sycl::sub_group lanes, Sums& sums, int32_t* rows, int stride) {
        const int lane = int(lanes.get_local_linear_id());
        unroll<4>([&](int i) {
            const Pack<int32_t, 4>& four = sums[i / 2];
            Whole::store<2>(rows, (lane / 4 + i % 2 * 8) * stride + i / 2 * 8 + lane % 4 * 2,
                            {{four[i % 2 * 2], four[i % 2 * 2 + 1]}});
        });
    }
};

}  // namespace nybble
