// out[m, n] = sum over k of x[m, k] * W[n, k] + bias[n], for a W of a few BITS and a middling
// batch, by Hopper's products of four warps.
//
// A block owns INPUTS rows of x, and SHARES of the TEAM shares of K. A share has every TEAM-th
// slice. Each of its warps has 16 rows of W, which it streams and decodes as in
// `four_bit_matmul.cu`. The tensor cores read x from shared memory. So `arrange_inputs` first
// stores it in the reader's order, just as it must lie there. If K is split among blocks, `out`
// gets each one's sums in float32, and the bias goes into the first.
//
// The host also defines COLUMNS, WARPS, SLOTS and SHARED_BYTES.

struct Arguments {
    const u16* x;
    u32* arranged;  // [tiles of x, pieces of 8 columns, INPUTS, 4]
    void* out;
    u32 batch;
    u32 planes[2][4];
    Part part;
};

constexpr u32 kSplits = TEAM / SHARES, kShareWarps = WARPS / SHARES, kOwnRows = 16 * kShareWarps;
constexpr u32 kPieceBytes = 16 * INPUTS, kBlockBytes = 8 * kPieceBytes;  // of 8 and 64 columns
constexpr u32 kStages = 2, kStageBlocks = INPUTS * SHARES <= 128 ? 4 : 512 / (INPUTS * SHARES);
constexpr u32 kStageBytes = kStageBlocks * kBlockBytes, kSliceStages = 4 / kStageBlocks;
constexpr int kSums = INPUTS / 8;
constexpr bool kDecodesAhead = INPUTS < 128;  // during its own products, if it has the registers

struct Stages {
    alignas(128) u8 inputs[kStages][kStageBytes];
    unsigned long long filled[kStages];
    u32 readers_done[kStages];
};

union Shared {
    struct {
        alignas(128) u8 tables[kTileItems == 1 ? sizeof(Tables) : 128];  // wider codes use none
        u8 rings[WARPS][kRingBytes];
        Stages stages[SHARES];
    } input;
    float sums[SHARES][INPUTS][kOwnRows + 4];  // the padding spreads stores over all banks
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host must know the size");

// A warp takes one slice of eight inputs.
extern "C" __global__ void __launch_bounds__(32)
    arrange_inputs(const __grid_constant__ Arguments a) {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    const u32 slice = blockIdx.x % kSlices, first = blockIdx.x / kSlices * 8;
    const u16* x =
        a.x + size_t(min(first + threadIdx.x / 4, a.batch - 1)) * COLUMNS + slice * kSlice;
    Inputs held;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) held[piece][0] = own_piece<true>(x + 32 * piece);
    Reader::arrange(held);
    u32* to = a.arranged + (size_t(first / INPUTS) * kSlices + slice) * kBlockBytes +
              first % INPUTS * 4 + threadIdx.x;
#pragma unroll
    for (const auto& piece : held) {
        to[0] = piece[0].x, to[4 * INPUTS] = piece[0].y;
        to[8 * INPUTS] = piece[0].z, to[12 * INPUTS] = piece[0].w;
        to += 16 * INPUTS;
    }
}

// The inputs of one share. Whichever warp is the last to finish with a stage has it filled again.
class InputRing {
public:
    __device__ InputRing(Stages& stages, const u32* tile, u32 slice)
        : stages_(stages), tile_(tile), first_slice_(slice) {}

    // One thread calls this and then `start`, before a barrier.
    __device__ void prepare() const {
#pragma unroll
        for (u32 stage = 0; stage < kStages; ++stage) {
            asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(stage)) : "memory");
            stages_.readers_done[stage] = 0;
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    __device__ void start() const {
#pragma unroll
        for (u32 stage = 0; stage < kStages; ++stage) request(stage);
    }

    // Returns the shared address of this block of the current slice.
    __device__ u32 await_block(int block) const {
        if (block % kStageBlocks == 0) await_phase(barrier(turn_ % kStages), turn_ / kStages);
        return shared_address(stages_.inputs[turn_ % kStages]) + block % kStageBlocks * kBlockBytes;
    }

    __device__ void end_block(int block) {
        if ((block + 1) % kStageBlocks) return;
        u32* done = stages_.readers_done + turn_ % kStages;
        if (threadIdx.x % 32 == 0 && atomicInc(done, kShareWarps - 1) == kShareWarps - 1)
            request(turn_ + kStages);
        __syncwarp();
        ++turn_;
    }

private:
    __device__ u32 barrier(u32 stage) const { return shared_address(stages_.filled + stage); }

    __device__ void request(u32 turn) const {
        const u32 stage = turn % kStages, slice = first_slice_ + turn / kSliceStages * kTeam;
        if (slice >= kSlices) return;
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%2], [%3], %1, [%0];"
                     :
                     : "r"(barrier(stage)), "r"(kStageBytes),
                       "r"(shared_address(stages_.inputs[stage])),
                       "l"(tile_ + (slice * kSliceStages + turn % kSliceStages) * (kStageBytes / 4))
                     : "memory");
    }

    Stages& stages_;
    const u32* tile_;
    u32 first_slice_, turn_ = 0;
};

#define SUMS_4(at) "+f"(sums[at].x), "+f"(sums[at].y), "+f"(sums[at].z), "+f"(sums[at].w)
#define SUMS_8(at) SUMS_4(at), SUMS_4(at + 1)
#define PRODUCT(width, registers, ...)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." ELEMENT "." ELEMENT         \
                 " {%0,%1,%2,%3,%4,%5,%6,%7" registers ", 1, 1, 1, 0;"                             \
                 : __VA_ARGS__                                                                     \
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(right))

// Starts one step, for up to 64 inputs.
__device__ void start_product(float4* sums, uint4 left, unsigned long long right) {
#if INPUTS == 16
    PRODUCT(16, "}, {%8,%9,%10,%11}, %12", SUMS_8(0));
#elif INPUTS == 32
    PRODUCT(32, ",%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20", SUMS_8(0), SUMS_8(2));
#else
    PRODUCT(
        64,
        ",%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,"
        "%30,%31}, {%32,%33,%34,%35}, %36",
        SUMS_8(0), SUMS_8(2), SUMS_8(4), SUMS_8(6));
#endif
}

__device__ void start_block(float4 (&sums)[kSums], uint4 (&weights)[4], u32 inputs) {
    const u32 right = matrix_at(inputs, kPieceBytes);
    fence_operands(weights);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int first = 0; first < kSums; first += 8)
            start_product(sums + first, weights[step],
                          described(right + 2 * step * INPUTS + 8 * first));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ void await_products(float4 (&sums)[kSums]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int at = 0; at < kSums; ++at) asm volatile("" : SUMS_4(at));
}

__device__ void store_sums(const Arguments& a, const Shared& shared, u32 first_input,
                           u32 first_row) {
    constexpr u32 kFours = kOwnRows / 4;
    const u32 split = blockIdx.x % kSplits, place = threadIdx.x % kFours * 4,
              row = first_row + place;
    const auto bias = [&](u32 at) {
        return split ? 0 : bias_of(a.part.bias, a.part.bias_is_float32, row + at);
    };
    const float4 biases = {bias(0), bias(1), bias(2), bias(3)};
    const u32 inputs = min(INPUTS, a.batch - first_input);
    for (u32 input = threadIdx.x / kFours; input < inputs; input += kThreads / kFours) {
        float4 total = biases;
#pragma unroll
        for (const auto& sums : shared.sums) {
            const float4 more = *reinterpret_cast<const float4*>(&sums[input][place]);
            total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
        }
        const size_t to = ((size_t(split) * a.batch + first_input + input) * a.part.rows + row) / 4;
        if (kSplits > 1) {
            static_cast<float4*>(a.out)[to] = total;
        } else {
            static_cast<uint2*>(a.out)[to] = {rounded_pair(total.x, total.y),
                                              rounded_pair(total.z, total.w)};
        }
    }
}

// It may read W at once: `arrange_inputs` lets it start only when all earlier kernels have ended.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    warpgroups(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // known to be uniform
    const u32 lane = threadIdx.x % 32, quad = lane / 4, share = warp / kShareWarps;
    // Neighbouring blocks share their weights. The last overlaps its neighbour, to need no mask.
    const u32 groups = (a.batch + INPUTS - 1) / INPUTS, tile = blockIdx.x / kSplits;
    const u32 first_row = min(tile / groups * kOwnRows, a.part.rows - kOwnRows);
    const u32 first_input = tile % groups * INPUTS, place = warp % kShareWarps * 16;
    const u32 own_row = first_row + place, first_slice = blockIdx.x % kSplits * SHARES + share;

    asm volatile("griddepcontrol.launch_dependents;");
    const u32* arranged = a.arranged + size_t(first_input) * (COLUMNS / 2);
    InputRing inputs(shared.input.stages[share], arranged, first_slice);
    const bool leads = place == 0 && lane == 0;
    if (leads) inputs.prepare();

    Tables& tables = *reinterpret_cast<Tables*>(shared.input.tables);
    Reader reader(&a.part, 0, own_row, first_slice, tables);
    Feeder feeder(a.part, reader, own_row, first_slice);
    const u32 ring = shared_address(shared.input.rings[warp]);
#pragma unroll
    for (int ahead = 0; ahead < SLOTS; ++ahead) feeder.request(ring + ahead * kSlotBytes, ahead);
#if DIVIDEND
    const float upper = a.part.divisors[own_row + quad],
                lower = a.part.divisors[own_row + quad + 8];
#endif
    Reader::fill(tables, a.planes);
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (leads) inputs.start();
    reader.finish(tables);
    __syncthreads();

    float4 sums[kSums] = {};
    u32 slot = ring;
#pragma unroll 1
    for (; feeder.has_slice(); feeder.next_slice()) {
        Reader::Codes codes;
        const Reader::Scales scales = feeder.take_tile(ring, slot, 0, codes);
        uint4 weights[2][4];
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            if (!kDecodesAhead || block == 0)
                reader.decode_block(codes, scales, block, weights[block % 2]);
            start_block(sums, weights[block % 2], inputs.await_block(block));
            if (kDecodesAhead && block < 3)
                reader.decode_block(codes, scales, block + 1, weights[1 - block % 2]);
            await_products(sums);
            inputs.end_block(block);
        }
    }

#if DIVIDEND
    const float2 factors = {__fdividef(DIVIDEND, upper), __fdividef(DIVIDEND, lower)};
#pragma unroll
    for (float4& four : sums)
        four = {four.x * factors.x, four.y * factors.x, four.z * factors.y, four.w * factors.y};
#endif
    __syncthreads();
#pragma unroll
    for (int at = 0; at < kSums; ++at) {
        auto* two = shared.sums[share] + 8 * at + 2 * (lane % 4);
        two[0][place + quad] = sums[at].x, two[1][place + quad] = sums[at].y;
        two[0][place + quad + 8] = sums[at].z, two[1][place + quad + 8] = sums[at].w;
    }
    __syncthreads();
    store_sums(a, shared, first_input, first_row);
}
