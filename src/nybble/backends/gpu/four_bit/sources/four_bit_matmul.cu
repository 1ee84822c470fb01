// out[m, n] = sum over k of x[m, k] * W[n, k] + bias[n], for a W of a few BITS and a small batch.
//
// A block owns ROW_TILES * 16 rows of W and BATCH_TILES * 8 of x, and deals slices of K out to its
// warps. Each warp streams its slices through a ring in shared memory, with no barrier: first x,
// which it then holds in registers, and then each tile of W. A `Reader` of the weight's format
// turns the codes into the tensor cores' left operands, and scales those or the sums. The warps'
// totals are added in a fixed order.
//
// One launch serves PARTS weights that have the same input, and deals its blocks out to them. With
// an ACTIVATION (1: SiLU, 2: GELU) there are two, and each block gives half of its warps to each.
// With a NORM (1: plain, 2: one is added to its weight), x is multiplied by the norm's weight as it
// is read, and the sums by the inverse of its RMS. A residual is added last.
//
// For a SINGLE input, the tensor cores' eight columns hold its four blocks of a slice, twice each.
// A lane then needs a quarter of the inputs and of the scales, which leaves registers for more
// warps, and x does not go through the ring.
//
// With CHOSEN, the one part is a stack of experts. The batch then counts pairs of a token and its
// choice, and a block takes one pair.
//
// The host also defines COLUMNS, ROW_TILES, BATCH_TILES, WARPS, TEAM, SLOTS and SHARED_BYTES.

struct Arguments {
    const u16* x;
    u16* out;
    const u16* norm;
    const u16* residual;
    const long long* choices;
    u32 batch, outputs, experts, share;  // `share` pairs have the same input
    u32 prefetched;                      // columns
    float eps, factor;
    u32 planes[2][4];
    Part parts[PARTS];
};

struct Shared {
    union {
        struct {
            Tables tables;
            u8 rings[WARPS][kRingBytes];
        } input;                                // CUDA 12 takes no nameless struct
        float sums[WARPS][kBatch][kSumStride];  // after the last row comes the sum of x's squares
    };
    float divisors[2][128];
};
static_assert(kThreads >= 256, "a thread copies one entry of the nested code");
static_assert(!NORM || BATCH_TILES == 1, "there are squares for one tile of inputs");
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must know the size");

// Adds the squares of each input to the diagonal of `squares`, and applies the norm's weights.
__device__ void apply_norm(uint4& inputs, uint4 weights, float4& squares) {
#if NORM
    multiply({inputs.x, inputs.z, inputs.y, inputs.w}, inputs, 0, squares);
    multiply({inputs.z, inputs.x, inputs.w, inputs.y}, inputs, 1, squares);
    const auto scale = [](u32& x, u32 by) { x = multiply_add(x, by, NORM == 2 ? x : 0); };
    scale(inputs.x, weights.x), scale(inputs.y, weights.y);
    scale(inputs.z, weights.z), scale(inputs.w, weights.w);
#endif
}

__device__ float activated(float x) {
    // (1 + tanh(z)) / 2 is sigmoid(2 z), and the first constant is 2 sqrt(2 / pi).
    const float z = ACTIVATION == 2 ? 1.5957691216057308f * (x + 0.044715f * x * x * x) : x;
    return x / (1 + __expf(-z));
}

__device__ float team_sum(const Shared& shared, u32 team, u32 input, u32 place) {
    float total = 0;
#pragma unroll
    for (u32 member = 0; member < kTeam; ++member) {
        const auto& sums = shared.sums[team * kTeam + member];
        total += SINGLE ? (sums[0][place] + sums[2][place]) + (sums[4][place] + sums[6][place])
                        : sums[input][place];
    }
    return DIVIDEND && place < kRows ? total * __fdividef(DIVIDEND, shared.divisors[team][place])
                                     : total;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    four_bit_matmul(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // known to be uniform
    const u32 lane = threadIdx.x % 32, quad = lane / 4, team = ACTIVATION ? warp / kTeam : 0;
    // Neighbouring blocks share their weights. The last overlaps its neighbour, to need no mask.
    constexpr u32 kInputs = SINGLE ? 1 : kBatch;
    const u32 groups = (a.batch + kInputs - 1) / kInputs;
    u32 which = 0, own_row = blockIdx.x / groups * kRows;
    for (; !ACTIVATION && which + 1 < PARTS && own_row >= a.parts[which].rows; ++which) {
        own_row -= (a.parts[which].rows + kRows - 1) / kRows * kRows;
    }
    const Part& own = a.parts[which + team];
    const u32 first_row = min(own_row, own.rows - kRows),
              first_input = blockIdx.x % groups * kInputs;
    const u32 inputs = min(kInputs, a.batch - first_input);

#if STARTS_EARLY
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    for (u32 row = warp % kTeam; !CHOSEN && row < kRows && lane == 0; row += kTeam) {
        const size_t start = size_t(first_row + row) * COLUMNS;
        prefetch(own.packed + start / 8 * BITS, a.prefetched / 8 * BITS);
        Reader::prefetch_scales(own, start, a.prefetched);
    }
    if (NORM && threadIdx.x == 0 && blockIdx.x < 2) prefetch(a.norm, 2 * COLUMNS);
    Reader::fill(shared.input.tables, a.planes);
#if STARTS_EARLY
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif

    const long long choice = CHOSEN ? a.choices[first_input] : 0;
    const bool is_known = !CHOSEN || (choice >= 0 && choice < a.experts);
    const u32 above = is_known ? u32(choice) * own.rows : 0;  // the rows of other experts
    const u32 first_x = CHOSEN ? first_input / a.share : first_input;
    Reader reader(a.parts + which, team, above + first_row, warp % kTeam, shared.input.tables);
    const u16* x = a.x + size_t(first_x) * COLUMNS;
    Feeder feeder(own, reader, above + first_row, warp % kTeam, x, inputs);
    uint4 coming[2] = {}, factors[kPieces] = {};
    const auto request_single = [&](int turns) {
#pragma unroll
        for (int piece = 0; SINGLE && piece < 2; ++piece) {
            const u32 column =
                feeder.first_column() + turns * kTeam * kSlice + quad / 2 * 64 + 32 * piece;
            if (!feeder.has_slice(turns)) continue;
            coming[piece] = own_piece<true>(x + column);
            if (NORM) factors[piece] = own_piece<true>(a.norm + column);
        }
    };
    request_single(0);
    const u32 ring = shared_address(shared.input.rings[warp]);
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) {
        feeder.request(ring + ahead % SLOTS * kSlotBytes, ahead);
    }
    reader.finish(shared.input.tables);
#if DIVIDEND
    if (const u32 row = threadIdx.x % (32 * kTeam); row < kRows)
        copy_for_later(shared.divisors[team] + row, own.divisors + above + first_row + row);
#endif
    __syncthreads();

    float4 squares = {};
    float4 totals[ROW_TILES][BATCH_TILES] = {};
    u32 slot = ring;
#pragma unroll 1
    for (; feeder.has_slice(); feeder.next_slice()) {
        Inputs held;
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
            if (SINGLE) held[piece][0] = coming[piece % 2];
            if (NORM && !SINGLE)
                factors[piece] = own_piece<true>(a.norm + feeder.first_column() + 32 * piece);
        }
#pragma unroll
        for (int item = 0; item < kInputItems; ++item) {
            feeder.await_oldest_slot();
            // Rows past the batch hold leftovers, which reach only sums that are never stored.
#pragma unroll
            for (u32 part = 0; part < 4; ++part) {
                const u32 from = slot + quad * 256 + (part ^ quad % 2) * 64;
                held[(item % 2 * 4 + part) % kPieces][item / 2] =
                    own_piece<false>(__cvta_shared_to_generic(from));
            }
            feeder.refill(ring, slot, item);
        }
#pragma unroll
        for (int piece = 0; NORM && piece < kPieces; ++piece)
            apply_norm(held[piece][0], factors[piece], squares);
        request_single(1);
        Reader::arrange(held);
        reader.begin_slice(held);

#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile) {
            Reader::Codes words;
            const Reader::Scales scales = feeder.take_tile(ring, slot, tile, words);
            reader.add_tile(words, scales, held, totals[tile], tile);
        }
    }

    if (DIVIDEND) await_all_copies();
    __syncthreads();
    if (NORM && lane % 4 == quad / 2)
        shared.sums[warp][quad][kRows] = quad % 2 ? squares.y : squares.x;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
#pragma unroll
        for (int part = 0; part < BATCH_TILES; ++part) {
            float* sums = &shared.sums[warp][8 * part + 2 * (lane % 4)][16 * tile + quad];
            const float4 total = totals[tile][part];
            sums[0] = total.x;
            sums[kSumStride] = total.y;
            sums[8] = total.z;
            sums[kSumStride + 8] = total.w;
        }
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < inputs * kRows; at += kThreads) {
        const u32 input = at / kRows, place = at % kRows, row = first_row + place;
        if (row < own_row) continue;
        const Part& part = a.parts[which];
        const size_t to = size_t(first_input + input) * a.outputs + part.first_output + row;
        const float scale = NORM ? rsqrtf(team_sum(shared, 0, input, kRows) / COLUMNS + a.eps) : 1;
        float total = team_sum(shared, 0, input, place) * scale +
                      bias_of(part.bias, part.bias_is_float32, above + row);
        if (ACTIVATION) {
            const float up = team_sum(shared, kTeams - 1, input, place) * scale;
            const Part& last = a.parts[PARTS - 1];
            total = activated(total) * (up + bias_of(last.bias, last.bias_is_float32, row));
        }
        total = is_known ? total * a.factor : 0;
        if (a.residual) total += widened(a.residual[to]);
        a.out[to] = rounded(total);
    }
}
