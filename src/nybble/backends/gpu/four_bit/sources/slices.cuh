// How `four_bit_matmul.cu` and `warpgroups.cu` divide a weight among their warps.

#define STARTS_EARLY (__CUDA_ARCH__ == 900)

constexpr u32 kThreads = 32 * WARPS, kRows = 16 * ROW_TILES, kBatch = 8 * BATCH_TILES;
constexpr u32 kTeams = ACTIVATION ? 2 : 1, kTeam = TEAM;  // warps that share out a row's slices
constexpr u32 kSlice = 256, kSlices = COLUMNS / kSlice;
// A slot holds 128 bytes of 16 rows of W with their scales, or half a slice of 8 rows of x.
constexpr int kInputItems = FEEDS_INPUTS ? 2 * BATCH_TILES : 0;
constexpr int kTileItems = (BITS + HIGH_BITS + 3) / 4;
constexpr int kItems = kInputItems + ROW_TILES * kTileItems;
// A row that is IN_PLANES has one for each bit, and a slot then holds 32 bytes of up to four.
constexpr u32 kPlaneBytes = COLUMNS / 8, kRowBytes = kPlaneBytes * BITS;
constexpr u32 kSliceBytes = kSlice / 8 * (IN_PLANES ? 1 : BITS);
constexpr u32 kItemBytes = IN_PLANES ? 4 * kPlaneBytes : 128;  // from a tile's first to its second
constexpr u32 kSlotBytes = 2304, kRingBytes = SLOTS * kSlotBytes;
constexpr u32 kScalesAt = 2048;          // in a slot
constexpr int kPieces = SINGLE ? 2 : 8;  // of eight inputs, that a lane holds of a slice
constexpr u32 kSumStride = kRows + 4;    // spreads a warp's stores over all banks

using Inputs = uint4[kPieces][BATCH_TILES];

struct Tables {
    uint4 pairs[256][8];  // for each stored byte, with a copy in every bank
    float nested_code[2][256];
};

// A prefetch into L2 cannot go stale, so it may run while the previous kernel still writes.
__device__ void prefetch(const void* from, u32 bytes) {
#if STARTS_EARLY
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

template <typename T> __device__ T load_shared(u32 address) {
    return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// A lane has a word of every 16 bytes of W. Of 32 inputs, this returns the eight that go with its
// words. In global memory they may be the work of a kernel that ran beside this one.
template <bool kIsGlobal> __device__ uint4 own_piece(const void* inputs) {
    const uint4* eights = static_cast<const uint4*>(inputs) + threadIdx.x % 4;
    if (BITS != 8) return kIsGlobal ? __ldcg(eights) : *eights;
    const uint2* fours = static_cast<const uint2*>(inputs) + threadIdx.x % 4;
    const uint2 first = kIsGlobal ? __ldcg(fours) : fours[0],
                second = kIsGlobal ? __ldcg(fours + 4) : fours[4];
    return {first.x, first.y, second.x, second.y};
}
