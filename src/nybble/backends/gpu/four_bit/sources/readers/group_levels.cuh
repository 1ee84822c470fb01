// Turning the codes of weights in groups into floats. The host defines IS_FLOAT.

// What both readers of groups do alike.
struct GroupReader : PlainReader {
    __device__ static void prefetch_scales(const Part& part, size_t first_weight, u32 count) {
        prefetch_groups(part, first_weight, count);
    }

    __device__ static void fill(Tables& tables, const u32 (&planes)[2][4]) {
        if (IS_FLOAT && BITS == 4) fill_pairs(tables, planes, true);
    }

    // Whole numbers are decoded in pairs, of a word's nibble and the same one of its other half.
    __device__ static void arrange(Inputs& held) {
#pragma unroll
        for (int at = 0; !IS_FLOAT && BITS == 4 && at < kPieces * BATCH_TILES; ++at) {
            uint4& x = held[at % kPieces][at / kPieces];
            x = {permute(x.x, x.z, 0x5410), permute(x.x, x.z, 0x7632), permute(x.y, x.w, 0x5410),
                 permute(x.y, x.w, 0x7632)};
        }
    }
};

// Puts the bits of `word` from `from` on into `others` at `to`, where `mask` says.
__device__ u32 with_bits(u32 others, u32 word, int from, int to, u32 mask) {
    u32 both;  // (a & b) | c
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;"
        : "=r"(both)
        : "r"(from < to ? word << to - from : word >> from - to), "r"(mask << to), "r"(others));
    return both;
}

// Returns the levels of two bytes. That of a whole number is its code less 128.
__device__ u32 pair_of_bytes(u32 word, int half) {
    // float16 1024 + code. A constant that the assembler saw would be moved at each use.
    u32 both = permute(word, 0x64 + threadIdx.y, half ? 0x4342 : 0x4140);
#if IS_FLOAT && BITS == 8
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(word >> 16 * half)));
#else
    asm("sub.f16x2 %0, %0, %1;" : "+r"(both) : "r"(0x64806480));
#endif
#if !IS_TURING
    if (ELEMENT[0] == 'b') {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(both)
            : "f"(from_half(both >> 16)), "f"(from_half(both)));
    }
#endif
    return both;
}
