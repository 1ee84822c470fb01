// out[m, n] = sum over k of x[m, k] * W[n, k] + bias[n], for a packed 4-bit W and a middling batch.
//
// A block owns 256 rows of W, BATCH_TILES * 8 of x, and one of SPLITS shares of K. Its warps read
// the same inputs from shared memory, and each has 32 rows of W of its own, which go straight to
// registers. In a step, a lane has 32 neighbouring weights of four rows, with a scale for each: the
// order along K does not matter as long as the inputs agree. The next step's loads wait in
// registers, which needs no asynchronous copy. With several shares, `out` gets each one's sums in
// float32, and the bias goes into the first.
//
// The host also defines COLUMNS and BLOCK_SHIFT, the logarithm of the blocksize.

struct Arguments {
    const uint4* x;
    void* out;
    const uint4* packed;
    const float* scales;
    const void* bias;
    u32 batch, rows, bias_is_float32;
    u32 planes[2][4];  // the low bytes of the table's values, and the high ones
};

constexpr u32 kThreads = 256, kRows = 256, kBatch = 8 * BATCH_TILES, kStep = 128;
constexpr u32 kSteps = COLUMNS / kStep, kShare = (kSteps + SPLITS - 1) / SPLITS;
// The widest tile is short of registers, so it loads late and a little at a time.
constexpr bool kIsTight = BATCH_TILES == 16;
constexpr u32 kPieces = kBatch * kStep / 8, kTurns = kIsTight ? 4 : 1;  // of 16 bytes of x
constexpr u32 kHeld = kPieces / kThreads / kTurns;
constexpr u32 kRunShift = BLOCK_SHIFT - 5;  // a run is a lane's 32 weights

struct Weights {
    uint4 words[4];
    float scales[4];
};

// A step reads half a cache line of each row, and this has the next step's half fetched too.
__device__ uint4 load_ahead(const uint4* from) {
    uint4 words;
    asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(from));
    return words;
}

__device__ uint4 decode(u32 word, u32 scale, const u32 (&planes)[2][4]) {
    const uint4 pairs = look_up_pairs(word, planes);
    return {multiply_add(pairs.x, scale, 0), multiply_add(pairs.y, scale, 0),
            multiply_add(pairs.z, scale, 0), multiply_add(pairs.w, scale, 0)};
}

__device__ void store(const Arguments& a, u32 input, u32 row, float4 sums, float4 bias) {
    if (input >= a.batch) return;
    sums = {sums.x + bias.x, sums.y + bias.y, sums.z + bias.z, sums.w + bias.w};
    const size_t at = ((size_t(blockIdx.x % SPLITS) * a.batch + input) * a.rows + row) / 4;
    if (SPLITS > 1) {
        static_cast<float4*>(a.out)[at] = sums;
    } else {
        static_cast<ushort4*>(a.out)[at] = {rounded(sums.x), rounded(sums.y), rounded(sums.z),
                                            rounded(sums.w)};
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    four_bit_batches(const __grid_constant__ Arguments a) {
    extern __shared__ uint4 inputs[];  // two buffers of kPieces
    const u32 quad = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
    // Neighbouring blocks share their weights.
    const u32 groups = (a.batch + kBatch - 1) / kBatch, tile = blockIdx.x / SPLITS;
    const u32 first_input = tile % groups * kBatch,
              own_row = tile / groups * kRows + threadIdx.x / 4 * 4;
    const u32 first = blockIdx.x % SPLITS * kShare, end = min(first + kShare, kSteps);
    // Rows and inputs that do not exist get other values, and their sums are never stored.
    const size_t first_run = size_t(min(own_row, a.rows - 4)) * (COLUMNS / 32) + 4 * first + part;
    const uint4* packed = a.packed + first_run;
    const float* scales = a.scales + (first_run >> kRunShift);
    u32 run = first_run % (1 << kRunShift);  // counted from the block of `scales`
    // A row's pieces are transposed, 4 x 4, so that the lanes of a quad read neighbours.
    const u32 own_input = first_input + threadIdx.x / 16;
    const uint4* x = a.x + size_t(own_input) * (COLUMNS / 8) + 16 * first + 4 * part + quad % 4;

    Weights next;
    const auto request_weights = [&] {
#pragma unroll
        for (u32 row = 0; row < 4; ++row) {
            next.words[row] = load_ahead(packed + row * (COLUMNS / 32));
            next.scales[row] = __ldg(scales + ((run + row * (COLUMNS / 32)) >> kRunShift));
        }
        packed += 4, run += 4;
    };
    uint4 pieces[kHeld] = {};
    const auto request_inputs = [&](u32 turn) {
#pragma unroll
        for (u32 at = 0; at < kHeld; ++at) {
            const u32 further = 16 * (turn * kHeld + at);
            if (own_input + further < a.batch) pieces[at] = __ldg(x + further * (COLUMNS / 8));
        }
    };
    // Odd rows swap their fours, to be in other banks than the even ones.
    const auto store_inputs = [&](u32 step, u32 turn) {
        uint4* own = inputs + step % 2 * kPieces + (threadIdx.x ^ (threadIdx.x / 4 & 4));
#pragma unroll
        for (u32 at = 0; at < kHeld; ++at) own[(turn * kHeld + at) * kThreads] = pieces[at];
    };
#if __CUDA_ARCH__ == 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    if (first < end) {
        request_weights();
#pragma unroll
        for (u32 turn = 0; turn < kTurns; ++turn) request_inputs(turn), store_inputs(first, turn);
    }

    float4 totals[2][BATCH_TILES] = {};
#pragma unroll 1
    for (u32 step = first; step < end; ++step) {
        const uint4* buffer = inputs + step % 2 * kPieces;
        uint4 words[4];
        u32 factors[4];
#pragma unroll
        for (int row = 0; row < 4; ++row)
            words[row] = next.words[row], factors[row] = rounded(next.scales[row]) * 0x10001u;
        const bool goes_on = step + 1 < end;
        x += 16;
        __syncthreads();
#pragma unroll
        for (u32 word = 0; word < 4; ++word) {
            const u32 turn = word * kTurns / 4;
            if (goes_on && word * kTurns % 4 == 0) request_inputs(turn);
            if (goes_on && word == (kIsTight ? 2 : 0)) request_weights();
            uint4 rows[4];
#pragma unroll
            for (int row = 0; row < 4; ++row) {
                rows[row] = decode(words[row].x, factors[row], a.planes);
                words[row] = {words[row].y, words[row].z, words[row].w};
            }
#pragma unroll
            for (int tile = 0; tile < BATCH_TILES; ++tile) {
                if (kIsTight && tile % 4 == 0)
                    end_basic_block(a.rows == 4 * (16 * word + tile) + 1);
                const uint4 held =
                    buffer[(8 * tile + quad) * 16 + ((4 * word + part) ^ quad % 2 * 4)];
#pragma unroll
                for (int at = 0; at < 4; ++at) {
                    const uint4 upper = rows[at % 2 * 2], lower = rows[at % 2 * 2 + 1];
                    multiply(at < 2 ? uint4{upper.x, lower.x, upper.y, lower.y}
                                    : uint4{upper.z, lower.z, upper.w, lower.w},
                             held, at / 2, totals[at % 2][tile]);
                }
            }
            if (goes_on && (word + 1) * kTurns % 4 == 0) store_inputs(step + 1, turn);
        }
    }

    if (own_row >= a.rows) return;
    const auto own = [&](u32 row) {
        return first == 0 ? bias_of(a.bias, a.bias_is_float32, own_row + row) : 0;
    };
    const float4 bias = {own(0), own(1), own(2), own(3)};
#pragma unroll
    for (int tile = 0; tile < BATCH_TILES; ++tile) {
        const float4 upper = totals[0][tile], lower = totals[1][tile];
        const u32 input = first_input + 8 * tile + 2 * part;
        store(a, input, own_row, {upper.x, upper.z, lower.x, lower.z}, bias);
        store(a, input + 1, own_row, {upper.y, upper.w, lower.y, lower.w}, bias);
    }
}
