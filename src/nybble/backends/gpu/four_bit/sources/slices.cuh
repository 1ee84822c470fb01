// How `four_bit_matmul.cu` divides its work, and what its readers of weights have in common.

#define STARTS_EARLY (__CUDA_ARCH__ == 900)

constexpr u32 kThreads = 32 * WARPS, kRows = 16 * ROW_TILES, kBatch = 8 * BATCH_TILES;
constexpr u32 kTeams = ACTIVATION ? 2 : 1, kTeam = WARPS / kTeams;  // a team shares a weight
constexpr u32 kSlice = 256, kSlices = COLUMNS / kSlice;
// A slot holds 128 bytes of 16 rows of W with their scales, or half a slice of 8 rows of x.
constexpr int kInputItems = SINGLE ? 0 : 2 * BATCH_TILES, kTileItems = (BITS + HIGH_BITS + 3) / 4;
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

// Volatile, or the compiler puts it off until the end, and runs out of registers.
__device__ void add_product(float& total, float sum, float scale) {
    asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(total) : "f"(sum), "f"(scale));
}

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

__device__ uint4 load_matrices(u32 address) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
    return words;
}

// For the readers whose lanes take their words of the codes as they are.
struct PlainCodes {
    using Codes = uint4[(BITS + 3) / 4 * 4];

    __device__ static void read_codes(u32 slot, int half, Codes& words) {
        const u32 lane = threadIdx.x % 32;
#pragma unroll
        for (u32 at = 0; at < 4; ++at) {
            words[4 * half + at] =
                load_matrices(slot + lane % 16 * 128 + ((2 * at + lane / 16) ^ lane % 8) * 16);
        }
    }
};

// The scales of a slice's four blocks of 64, for a lane's two rows. For a SINGLE input only the
// first of each is read, and it is that of the lane's own block.
struct FourScales {
    float upper[4], lower[4];

    __device__ void add(float4& total, float4 sums, int block) const {
        if (SINGLE) {
            const bool is_own = threadIdx.x % 4 == block;
            total.x = is_own ? fmaf(sums.x, upper[0], total.x) : total.x;
            total.z = is_own ? fmaf(sums.z, lower[0], total.z) : total.z;
        } else {
            add_product(total.x, sums.x, upper[block]);
            add_product(total.y, sums.y, upper[block]);
            add_product(total.z, sums.z, lower[block]);
            add_product(total.w, sums.w, lower[block]);
        }
    }
};

// Indexes the table at `first` by a byte of `word`. The dot product picks, scales and adds at once.
template <typename T> __device__ T look_up(u32 word, int byte, u32 stride, u32 first) {
    u32 address;
    asm("dp4a.u32.u32 %0, %1, %2, %3;"
        : "=r"(address)
        : "r"(word), "r"(stride << 8 * byte), "r"(first));
    return load_shared<T>(address);
}

// One of the four steps through 64 columns, by one lookup for each stored byte. A lane's weights
// and inputs are neighbours, unlike in the instruction's layout: the order along K does not matter
// as long as both agree.
__device__ uint4 decode(uint4 words, int step, u32 pairs) {
    const u32 upper = step < 2 ? words.x : words.z, lower = step < 2 ? words.y : words.w;
    const int byte = step % 2 * 2;
    return {look_up<u32>(upper, byte, 128, pairs), look_up<u32>(lower, byte, 128, pairs),
            look_up<u32>(upper, byte + 1, 128, pairs), look_up<u32>(lower, byte + 1, 128, pairs)};
}

__device__ void fill_pairs(Tables& tables, const u32 (&planes)[2][4], bool is_first_low) {
#pragma unroll
    for (u32 turn = 0; turn < 256 * 8 / kThreads; ++turn) {
        const u32 at = turn * kThreads + threadIdx.x, byte = at / 8;
        const u32 pair = permute(look_up_pairs(byte, planes).x, 0, is_first_low ? 0x1032 : 0x3210);
        tables.pairs[byte][at % 8] = {pair, pair, pair, pair};
    }
}
