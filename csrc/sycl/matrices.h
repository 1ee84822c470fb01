// The fragments that a GPU's matrix units multiply, and a portable twin of them.
//
// Both take the same addresses, strides and layouts. So a kernel that is right with the twin, on
// the CPU device, hands joint_matrix the right operands too.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {

// A sub-group of kWidth adds a[kM, kK] * b[kK, kN] to kM x kN sums. a is row-major. b is
// column-major, or "packed": row-major, but with a column's neighbouring values joined into words.
template <class T, int kSubGroup, int M, int N, int K, bool kIsPacked> struct Fragments {
    using Element = T;
    using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;
    static constexpr int kWidth = kSubGroup, kM = M, kN = N, kK = K;
    static constexpr int kInWord = 4 / sizeof(T), kWords = kK / kInWord;
    static constexpr bool kPacked = kIsPacked;
};

template <class T> using NvidiaFragments = Fragments<T, 32, 16, 16, 16, false>;
// 16 columns on Data Center GPU Max, Arc B-series and Lunar Lake; 8 on Arc A-series.
template <class T, int kColumns>
using IntelFragments = Fragments<T, kColumns, 8, kColumns, 32 / sizeof(T), true>;

// sum + the dot product of two sets of four int8.
inline int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
#else
    unroll<4>([&](int i) { sum += int8_t(a >> 8 * i) * int8_t(b >> 8 * i); });
#endif
    return sum;
}

namespace matrix = sycl::ext::oneapi::experimental::matrix;

// All addresses are in local memory.
template <class F> struct JointMatrices : F {
    static constexpr bool kIsTwin = false;
    using Sum = typename F::Sum;
    using Operand = std::conditional_t<
        std::is_same_v<typename F::Element, BFloat16>, sycl::ext::oneapi::bfloat16,
        std::conditional_t<std::is_same_v<typename F::Element, Half>, sycl::half, int8_t>>;

    using A = matrix::joint_matrix<sycl::sub_group, Operand, matrix::use::a, F::kM, F::kK,
                                   matrix::layout::row_major>;
    using B = matrix::joint_matrix<sycl::sub_group, Operand, matrix::use::b, F::kK, F::kN,
                                   F::kPacked ? matrix::layout::ext_intel_packed
                                              : matrix::layout::col_major>;
    using Sums = matrix::joint_matrix<sycl::sub_group, Sum, matrix::use::accumulator, F::kM, F::kN>;

    static void clear(sycl::sub_group lanes, Sums& sums) {
        matrix::joint_matrix_fill(lanes, sums, Sum{0});
    }

    template <class Fragment, class Panel>
    static void load(sycl::sub_group lanes, Fragment& fragment, const Panel& panel, int line,
                     int word) {
        const auto* first = reinterpret_cast<const Operand*>(panel.words + panel.place(line, word));
        matrix::joint_matrix_load(lanes, fragment, in_local_memory(first),
                                  Panel::kStride * F::kInWord);
    }

    static void add_product(sycl::sub_group lanes, Sums& sums, const A& a, const B& b) {
        matrix::joint_matrix_mad(lanes, sums, a, b, sums);
    }

    static void store(sycl::sub_group lanes, Sums& sums, Sum* rows, int stride) {
        matrix::joint_matrix_store(lanes, sums, in_local_memory(rows), stride,
                                   matrix::layout::row_major);
    }

private:
    template <class T> static auto in_local_memory(T* data) {
        // address_space_cast checks the pointer, which on NVIDIA GPUs is a call for each fragment.
        using Pointer = sycl::decorated_local_ptr<T>;
        return Pointer((typename Pointer::pointer)data);
    }
};

// Ordinary arithmetic. An operand is read when it is multiplied, so it must not change until then.
template <class F> struct TwinMatrices : F {
    static constexpr bool kIsTwin = true;
    static constexpr int kEach = F::kM * F::kN / F::kWidth, kRowsAtOnce = F::kWidth / F::kN;
    using Sum = typename F::Sum;

    struct A {
        const uint32_t* words;
        int stride;

        uint32_t word(int line, int index) const { return words[line * stride + index]; }
    };
    using B = A;
    using Sums = Pack<Sum, kEach>;

    static void clear(sycl::sub_group, Sums& sums) { sums = {}; }

    template <class Panel>
    static void load(sycl::sub_group, A& fragment, const Panel& panel, int line, int word) {
        fragment = {panel.words + panel.place(line, word), Panel::kStride};
    }

    static void add_product(sycl::sub_group lanes, Sums& sums, const A& a, const B& b) {
        const int lane = int(lanes.get_local_linear_id()), column = lane % F::kN;
        const int first_row = kRowsAtOnce == 1 ? 0 : lane / F::kN;
#pragma nounroll
        for (int word = 0; word < F::kWords; ++word) {
            const uint32_t of_b = F::kPacked ? b.word(word, column) : b.word(column, word);
            unroll<kEach>([&](int i) {
                sums[i] = dot(a.word(first_row + i * kRowsAtOnce, word), of_b, sums[i]);
            });
        }
    }

    static void store(sycl::sub_group lanes, Sums& sums, Sum* rows, int stride) {
        const int lane = int(lanes.get_local_linear_id());
        unroll<kEach>([&](int i) {
            rows[(lane / F::kN + i * kRowsAtOnce) * stride + lane % F::kN] = sums[i];
        });
    }

private:
    static Sum dot(uint32_t a, uint32_t b, Sum sum) {
        if constexpr (F::kInWord == 4) {
            return dot4(a, b, sum);
        } else {
            using T = typename F::Element;
            sum = sycl::fma(widen(T{uint16_t(a)}), widen(T{uint16_t(b)}), sum);
            return sycl::fma(widen(T{uint16_t(a >> 16)}), widen(T{uint16_t(b >> 16)}), sum);
        }
    }
};

// Calls body(Matrices{}) with the queue's matrix units for T, or on a CPU with their twin. Returns
// false if the queue has none.
template <class T, class Target = Shape, class Body>
bool with_matrix_units(const Queue& queue, const Body& body) {
    const auto use = [&](auto fragments) {
        using F = decltype(fragments);
        if (queue.matrix_columns != F::kN) return false;
        queue.is_cpu ? body(TwinMatrices<F>{}) : body(JointMatrices<F>{});
        return true;
    };
    if constexpr (std::is_same_v<Target, NvidiaShape>) return use(NvidiaFragments<T>{});
    if constexpr (std::is_same_v<Target, IntelShape>)
        return use(IntelFragments<T, 16>{}) || use(IntelFragments<T, 8>{});
    return false;
}

}  // namespace nybble
