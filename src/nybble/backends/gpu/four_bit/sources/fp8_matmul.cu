// out[m, n] = sum over k of x[m, k] * W[n, k] for a packed 4-bit W, on Hopper's FP8 tensor cores.
// The rows of both are scaled to FP8's range and rounded, as in `reference/eight_bit.py`.
//
// A block owns 128 rows of W and 256 of x. In a step of 256 columns, a lane has one block of 64
// weights in each of two rows. It rounds that block's 16 values to FP8, and looks the codes up in
// those, which gives the left operands. The order along K does not matter as long as x agrees, so
// `round_inputs` stores x in that order, just as it must lie in shared memory. L2 is too slow to
// give x to each block, so two blocks form a cluster, and each fetches half of it for both.
//
// The host also defines NESTED, COLUMNS and PARTS.

using Part = PartWith<BlockScales>;

struct Arguments {
    const u16* x;
    uint4* rounded;  // [tiles of x, steps, 16 pieces, 256 inputs]
    float* input_scales;
    u16* out;
    u32 batch, outputs, row_tiles;
    float values[16];
    Part parts[PARTS];
};

constexpr u32 kThreads = 256, kRows = 128, kBatch = 256, kStep = 256, kSteps = COLUMNS / kStep;
constexpr u32 kStages = 3, kStageBytes = kBatch * kStep, kPieceBytes = 16 * kBatch;
constexpr u32 kCluster = 2;
constexpr float kLargest = 448, kTiny = 0x1p-100f;

struct Shared {
    u8 inputs[kStages][kStageBytes];
    uint4 words[2][2][kThreads];  // of each thread's two rows, for the next step
    float input_scales[kBatch], nested_code[256];
    unsigned long long filled[kStages], emptied[kStages];
};

// The first value gets the lowest byte.
__device__ u32 as_fp8(float4 values, float factor) {
    u32 bytes;
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
        : "=r"(bytes)
        : "f"(values.x * factor), "f"(values.y * factor), "f"(values.z * factor),
          "f"(values.w * factor));
    return bytes;
}

// A byte of W has its first code in the upper nibble, so neighbouring inputs change places.
__device__ u32 swapped_fp8(u32 first, u32 second, float factor) {
    return as_fp8({widened(first >> 16), widened(first), widened(second >> 16), widened(second)},
                  factor);
}

// A block takes two inputs, one in its even threads and one in its odd ones.
extern "C" __global__ void __launch_bounds__(kThreads)
    round_inputs(const __grid_constant__ Arguments a) {
    __shared__ u32 maxima[kThreads / 32][2];
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    const u32 input = 2 * blockIdx.x + threadIdx.x % 2;
    const uint4* row = as_pieces(a.x + size_t(min(input, a.batch - 1)) * COLUMNS);
    u32 most = 0;  // as bits, among which NaN is the largest
#pragma unroll 4
    for (u32 at = threadIdx.x / 2; at < COLUMNS / 8; at += kThreads / 2) {
        const uint4 eight = __ldcg(row + at);
        const auto larger = [](u32 a, u32 b) { return __vmaxu2(a & 0x7FFF7FFF, b & 0x7FFF7FFF); };
        most = larger(most, larger(larger(eight.x, eight.y), larger(eight.z, eight.w)));
    }
    most = max(most >> 16, most & 0xFFFF);
    for (int gap = 2; gap < 32; gap *= 2) most = max(most, __shfl_xor_sync(~0u, most, gap));
    if (threadIdx.x % 32 < 2) maxima[threadIdx.x / 32][threadIdx.x % 2] = most;
    __syncthreads();
    for (const auto& pair : maxima) most = max(most, pair[threadIdx.x % 2]);
    if (threadIdx.x < 2) a.input_scales[input] = widened(most) / (kLargest * kLargest);

    const float factor = kLargest / fmaxf(widened(most), kTiny);
    uint4* pieces = a.rounded + size_t(input / kBatch) * (COLUMNS / 16) * kBatch + input % kBatch;
    for (u32 at = threadIdx.x / 2; at < COLUMNS / 32; at += kThreads / 2) {
        u32 first[4], second[4];
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            const uint4 eight = __ldcg(row + at / 8 * 32 + 8 * block + at % 8);
            first[block] = swapped_fp8(eight.x, eight.y, factor);
            second[block] = swapped_fp8(eight.z, eight.w, factor);
        }
        pieces[2 * at * kBatch] = {first[0], first[1], first[2], first[3]};
        pieces[(2 * at + 1) * kBatch] = {second[0], second[1], second[2], second[3]};
    }
}

// Fetches this block's share of a step of x, into the shared memory of the whole cluster.
__device__ void request_inputs(Shared& shared, const uint4* tile, u32 step) {
    constexpr u32 kShare = kStageBytes / kCluster;
    const u32 first = blockIdx.x % kCluster * kShare;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%2], [%3], %4, [%0], %5;"
                 :
                 : "r"(shared_address(&shared.filled[step % kStages])), "r"(kStageBytes),
                   "r"(shared_address(shared.inputs[step % kStages] + first)),
                   "l"(tile + (size_t(step) * kStageBytes + first) / 16), "r"(kShare),
                   "h"(u16((1 << kCluster) - 1))
                 : "memory");
}

__device__ void hand_back(const unsigned long long& barrier, u32 block) {
    asm volatile("{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&barrier)),
                 "r"(block)
                 : "memory");
}

// An ordered arrival would wait for all of global memory.
__device__ void synchronize_cluster() {
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

#define TEN(t)                                                                                     \
    "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define SUMS_4(at) "+f"(sums[at].x), "+f"(sums[at].y), "+f"(sums[at].z), "+f"(sums[at].w)
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 1), SUMS_4(at + 2), SUMS_4(at + 3)
#define SUMS_64(at) SUMS_16(at), SUMS_16(at + 4), SUMS_16(at + 8), SUMS_16(at + 12)

// Starts the products of half a step, and waits for those before. `inputs` is a shared address.
__device__ void start_products(float4 (&sums)[32], uint4 (&weights)[4], u32 inputs) {
    fence_operands(weights);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        const unsigned long long right =
            described(matrix_at(inputs + 2 * at * kPieceBytes, kPieceBytes));
        asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" TEN() TEN(1) TEN(2)
                         TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)
                             TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, "
                                     "{%128,%129,%130,%131}, %132, 1, 1, 1;"
                     : SUMS_64(0), SUMS_64(16)
                     : "r"(weights[at].x), "r"(weights[at].y), "r"(weights[at].z),
                       "r"(weights[at].w), "l"(right));
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// A lane's blocks in one row of W.
class Row {
public:
    __device__ Row(const Arguments& a, const Part& part, Shared& shared, u32 row, int which)
        : a_(a), part_(part), code_(shared.nested_code),
          next_words_(shared.words[which][0] + threadIdx.x),
          first_(row * (COLUMNS / 64) + threadIdx.x % 4),
          offset_(NESTED ? *part.nested_offset : 0) {
        request(0);
        u32 most = 0;
#pragma unroll 16
        for (u32 step = 0; step < kSteps; ++step)
            most = max(most, __float_as_uint(fabsf(decoded(stored_scale(step)))));
        for (int gap = 1; gap < 4; gap *= 2) most = max(most, __shfl_xor_sync(~0u, most, gap));
        largest = __uint_as_float(most);
        factor_ = kLargest / fmaxf(largest, kTiny);
    }

    // Takes the block that was requested for `step`, and requests the next.
    __device__ void begin(u32 step) {
        const float factor = decoded(next_scale_) * factor_;
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            const float* four = a_.values + 4 * at;
            table_[at] = as_fp8({four[0], four[1], four[2], four[3]}, factor);
        }
        // The other row has made a request since.
        asm volatile("cp.async.wait_group 1;" ::: "memory");
        words_[0] = next_words_[0], words_[1] = next_words_[kThreads];
        request(min(step + 1, kSteps - 1));
    }

    // Returns four of the 64 weights.
    __device__ u32 four(int at) const {
        const uint4 half = words_[at / 8];
        const u32 words[] = {half.x, half.y, half.z, half.w};
        return look_up_bytes(words[at / 2 % 4], at % 2, table_);
    }

    float largest;

private:
    __device__ uint2 stored_scale(u32 step) const {
        const u32 block = first_ + 4 * step;
        if (!NESTED) return {__float_as_uint(__ldcg(part_.absmax + block)), 0};
        return {__ldca(reinterpret_cast<const u8*>(part_.absmax) + block),
                __float_as_uint(__ldca(part_.nested_absmax + (block >> part_.group_shift)))};
    }

    __device__ float decoded(uint2 scale) const {
        return NESTED ? code_[scale.x] * __uint_as_float(scale.y) + offset_
                      : __uint_as_float(scale.x);
    }

    __device__ void request(u32 step) {
        const uint4* words =
            reinterpret_cast<const uint4*>(part_.packed) + 2 * size_t(first_ + 4 * step);
        asm volatile("cp.async.ca.shared.global [%0], [%2], 16; cp.async.ca.shared.global [%1], "
                     "[%2 + 16], 16;"
                     "cp.async.commit_group;"
                     :
                     : "r"(shared_address(next_words_)),
                       "r"(shared_address(next_words_ + kThreads)), "l"(words)
                     : "memory");
        next_scale_ = stored_scale(step);
    }

    const Arguments& a_;
    const Part& part_;
    const float* code_;
    const uint4* next_words_;
    u32 first_, table_[4];
    float offset_, factor_;
    uint4 words_[2];
    uint2 next_scale_;
};

__device__ void decode(const Row& upper, const Row& lower, int half, uint4 (&weights)[4]) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        const int first = 8 * half + 2 * at;
        weights[at] = {upper.four(first), lower.four(first), upper.four(first + 1),
                       lower.four(first + 1)};
    }
}

// From one row's results for two inputs, to one input's for two rows.
__device__ u32 transposed(float first, float second) {
    u32 pair = rounded(first) | u32(rounded(second)) << 16;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// It may read W at once: `round_inputs` lets it start only when all earlier kernels have ended.
extern "C" __global__ void __cluster_dims__(kCluster) __launch_bounds__(kThreads, 1)
    fp8_matmul(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const u32 lane = threadIdx.x % 32, quad = lane / 4,
              first_input = blockIdx.x / a.row_tiles * kBatch;
    u32 which = 0, own_row = blockIdx.x % a.row_tiles * kRows;
    for (; which + 1 < PARTS && own_row >= a.parts[which].rows; ++which)
        own_row -= (a.parts[which].rows + kRows - 1) / kRows * kRows;
    const Part& part = a.parts[which];
    // The last block overlaps its neighbour, and stores the same values again.
    const u32 first_row = min(own_row, part.rows - kRows) + threadIdx.x / 32 * 16;

    if (NESTED) shared.nested_code[threadIdx.x] = part.nested_code[threadIdx.x];
    if (threadIdx.x < kStages) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], %2;"
                     "fence.mbarrier_init.release.cluster;"
                     :
                     : "r"(shared_address(shared.filled + threadIdx.x)),
                       "r"(shared_address(shared.emptied + threadIdx.x)),
                       "r"(kCluster * kThreads / 32)
                     : "memory");
    }
    synchronize_cluster();
    // In this order, a lane ends up with the results of four neighbouring rows.
    const u32 row = first_row + quad / 2 * 4 + quad % 2;
    Row upper(a, part, shared, row, 0), lower(a, part, shared, row + 2, 1);

    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    const uint4* tile = a.rounded + size_t(first_input) * (COLUMNS / 16);
    for (u32 step = 0; threadIdx.x == 0 && step < min(kStages, kSteps); ++step)
        request_inputs(shared, tile, step);
    const float input_scale = __ldcg(a.input_scales + first_input + threadIdx.x);

    float4 sums[32] = {};
    uint4 weights[2][4];
    upper.begin(0), lower.begin(0);
    decode(upper, lower, 0, weights[0]);
#pragma unroll 1
    for (u32 step = 0; step < kSteps; ++step) {
        const u32 inputs = shared_address(shared.inputs[step % kStages]);
        await_phase(shared_address(shared.filled + step % kStages), step / kStages);
        start_products(sums, weights[0], inputs);
        end_basic_block(step == a.outputs + kSteps);  // or decoding holds up those products
        decode(upper, lower, 1, weights[1]);
        start_products(sums, weights[1], inputs + kStageBytes / 2);
        upper.begin(step + 1), lower.begin(step + 1);
        decode(upper, lower, 0, weights[0]);
        if (threadIdx.x == 0 && step > 0 && step - 1 + kStages < kSteps) {
            await_phase(shared_address(shared.emptied + (step - 1) % kStages),
                        (step - 1) / kStages);
            request_inputs(shared, tile, step - 1 + kStages);
        }
        __syncwarp();
        // No product may run past the loop's end, where the assembler would reuse its operands.
        asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS_64(0), SUMS_64(16)::"memory");
        if (lane < kCluster && step + kStages < kSteps)
            hand_back(shared.emptied[step % kStages], lane);
    }

    asm volatile("cp.async.wait_all;" ::: "memory");
    shared.input_scales[threadIdx.x] = input_scale;
    // Neither block may leave while the other still needs its copies.
    synchronize_cluster();
#pragma unroll
    for (u32 at = 0; at < 32; ++at) {
        const float* scales = shared.input_scales + 8 * at + lane % 4 * 2;
        const auto finished = [&](float first, float second, const Row& own) {
            return transposed(first * scales[0] * own.largest, second * scales[1] * own.largest);
        };
        const uint2 four = {finished(sums[at].x, sums[at].y, upper),
                            finished(sums[at].z, sums[at].w, lower)};
        const size_t input = first_input + 8 * at + quad;
        u16* to = a.out + input * a.outputs + part.first_output + first_row + lane % 4 * 4;
        if (input < a.batch) *reinterpret_cast<uint2*>(to) = four;
    }
}
