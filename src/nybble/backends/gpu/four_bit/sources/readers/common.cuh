// What the readers of weights have in common. A `Reader` takes tiles of 16 rows and one slice.
//
// Its `add_tile` multiplies a tile by inputs in registers. For `warpgroups.cu` it needs a
// `decode_block`, which gives the scaled weights of 64 columns as the left operands of four steps.
// If the host defines a DIVIDEND, the kernel multiplies a row's sums by that over the row's
// divisor.

// Volatile, or the compiler puts it off until the end, and runs out of registers.
__device__ void add_product(float& total, float sum, float scale) {
    asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(total) : "f"(sum), "f"(scale));
}

__device__ uint4 load_matrices(u32 address) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
    return words;
}

// For scales that bypass the ring, which a warp asks for only one tile ahead. They are small, so
// this goes eight times as far into the row as the `columns` whose codes are prefetched.
__device__ void prefetch_factors(const void* all, size_t row, u32 row_bytes, u32 columns) {
    const u32 bytes = row_bytes / 16 * min(8 * columns / kSlice, kSlices) / kSlices * 16;
    if (row_bytes % 16 == 0 && bytes)
        prefetch(static_cast<const u8*>(all) + row * row_bytes, bytes);
}

// What a reader does unless it says otherwise.
struct PlainReader {
    template <class Part> __device__ static void prefetch_scales(const Part&, size_t, u32) {}

    __device__ void finish(Tables&) const {}

    __device__ void request(Copier&, u32, u32, bool) const {}

    // Puts a lane's inputs into the order of its weights.
    __device__ static void arrange(Inputs&) {}

    __device__ void begin_slice(Inputs&) const {}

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

// The `add_tile` of a reader that scales the weights.
template <class Reader>
__device__ void add_decoded(const Reader& reader, typename Reader::Codes& codes,
                            const typename Reader::Scales& scales, const Inputs& held,
                            float4 (&totals)[BATCH_TILES]) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
        uint4 weights[4];
        reader.decode_block(codes, scales, block, weights);
        float4 own[BATCH_TILES] = {};
        float4(&sums)[BATCH_TILES] = SINGLE ? own : totals;
#pragma unroll
        for (int at = 0; at < 4 * BATCH_TILES; ++at) {
            const int step = at / BATCH_TILES, part = at % BATCH_TILES;
            multiply(weights[step], held[(2 * block + step / 2) % kPieces][part], step, sums[part]);
        }
        if (SINGLE && threadIdx.x % 4 == block) totals[0].x += own[0].x, totals[0].z += own[0].z;
    }
}

// `upper` and `lower` hold the scale of a row twice.
__device__ uint4 scaled(uint4 levels, u32 upper, u32 lower) {
    return {multiply_add(levels.x, upper, 0), multiply_add(levels.y, lower, 0),
            multiply_add(levels.z, upper, 0), multiply_add(levels.w, lower, 0)};
}
