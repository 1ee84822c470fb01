// What the CUDA kernels share. The host defines ELEMENT as "bf16" or "f16".

#define IS_TURING (__CUDA_ARCH__ < 800)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;

// Adds the product of 16 x 16 weights and 16 x 8 inputs, which are one half of `inputs`.
__device__ void multiply(uint4 left, uint4 inputs, int half, float4& sums) {
    const u32 first = half % 2 ? inputs.z : inputs.x, second = half % 2 ? inputs.w : inputs.y;
#if IS_TURING
#define HALF_STEP "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, "
    asm(HALF_STEP "{%4, %5}, {%8}, {%0, %1, %2, %3};" HALF_STEP "{%6, %7}, {%9}, {%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#endif
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second));
}

// Returns a * b + c for pairs of elements.
__device__ u32 multiply_add(u32 a, u32 b, u32 c) {
    asm("fma.rn." ELEMENT "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

__device__ u16 rounded(float value) {
    u16 stored;
    asm("cvt.rn." ELEMENT ".f32 %0, %1;" : "=h"(stored) : "f"(value));
    return stored;
}

__device__ float widened(u16 stored) {
    if (ELEMENT[0] == 'b') return __uint_as_float(u32(stored) << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
}

__device__ float bias_of(const void* bias, bool is_float32, u32 row) {
    if (!bias) return 0;
    if (is_float32) return static_cast<const float*>(bias)[row];
    return widened(static_cast<const u16*>(bias)[row]);
}

// Keeps the assembler from moving work so far that registers spill.
__device__ void end_basic_block(bool never) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p trap;}" ::"r"(u32(never)) : "memory");
}
