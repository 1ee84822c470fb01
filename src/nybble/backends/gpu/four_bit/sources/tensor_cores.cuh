// What the CUDA kernels share. The host defines ELEMENT as "bf16" or "f16".

#define IS_TURING (__CUDA_ARCH__ < 800)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;

struct BlockScales {
    const float* absmax;  // or four codes in each
    const float* nested_absmax;
    const float* nested_code;
    const float* nested_offset;
    u32 group_shift, unused;
};

// One of several weights that have the same input.
template <class Scales> struct PartWith : Scales {
    const u8* packed;
    const void* bias;
    u32 rows, first_output, bias_is_float32;
};

__device__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ const uint4* as_pieces(const u16* values) {
    return reinterpret_cast<const uint4*>(values);
}

__device__ u32 permute(u32 a, u32 b, u32 selector) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
    return bytes;
}

// Looks up the four lower nibbles of `word` in 16 bytes, or its upper ones. See `nibbles.py`.
__device__ u32 look_up_bytes(u32 word, int half, const u32 (&table)[4]) {
    const u32 index = (word & 0x77777777) >> 16 * half;
    const u32 pick = ((word >> 1 & 0x44444444) | 0x32103210) >> 16 * half;
    return permute(permute(table[0], table[1], index), permute(table[2], table[3], index), pick);
}

// Returns a pair of values for each byte. `planes` are the table's low bytes, and its high ones.
__device__ uint4 look_up_pairs(u32 word, const u32 (&planes)[2][4]) {
    const auto pair = [&](int half, u32 selector) {
        return permute(look_up_bytes(word, half, planes[0]), look_up_bytes(word, half, planes[1]),
                       selector);
    };
    return {pair(0, 0x4051), pair(0, 0x6273), pair(1, 0x4051), pair(1, 0x6273)};
}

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

__device__ u32 rounded_pair(float low, float high) {
#if IS_TURING
    return rounded(low) | u32(rounded(high)) << 16;
#else
    u32 both;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#endif
}

__device__ u32 twice(float value) { return rounded_pair(value, value); }

// Unlike a permutation, this becomes part of the instruction that uses it.
__device__ u32 half_twice(u32 pair, int half) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

__device__ float from_half(u16 stored) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return value;
}

__device__ float widened(u16 stored) {
    return ELEMENT[0] == 'b' ? __uint_as_float(u32(stored) << 16) : from_half(stored);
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
