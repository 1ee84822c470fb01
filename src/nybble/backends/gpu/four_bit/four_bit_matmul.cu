// out[m, n] = sum over k of x[m, k] * W[n, k] + bias[n], for a packed 4-bit W and a small batch.
//
// A block owns ROW_TILES * 16 rows of W and BATCH_TILES * 8 of x, and deals slices of K out to its
// warps. Each warp streams its slices through a ring in shared memory, with no barrier: first x,
// which it then holds in registers, and then each tile of W. A stored byte becomes a register of
// the tensor cores' left operand by one lookup, in a table that has a copy in every bank. The sums
// of each 64 weights are scaled in float32, and the warps' totals are added in a fixed order.
//
// One launch serves PARTS weights that have the same input, and deals its blocks out to them.
//
// The host defines ELEMENT ("bf16" or "f16"), NESTED, COLUMNS, PARTS, ROW_TILES, BATCH_TILES,
// WARPS, SLOTS and SHARED_BYTES.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;

struct Arguments {
    const u16* x;
    u16* out;
    const u8* packed;
    const float* absmax;  // or four codes in each
    const float* nested_absmax;
    const float* nested_code;
    const float* nested_offset;
    const void* bias;
    u32 batch, rows, group_shift, bias_is_float32;
    u16 values[16];
};

struct Parts {
    Arguments each[PARTS];
};

constexpr u32 kThreads = 32 * WARPS, kRows = 16 * ROW_TILES, kBatch = 8 * BATCH_TILES;
constexpr u32 kSlice = 256, kSlices = COLUMNS / kSlice;
constexpr u32 kFirstColumns = kSlices < WARPS ? COLUMNS : WARPS * kSlice;
// A slot holds 16 rows of a slice of W with their scales, or half a slice of 8 rows of x.
constexpr int kInputItems = 2 * BATCH_TILES, kItems = kInputItems + ROW_TILES;
constexpr u32 kScalesAt = 2048, kSlotBytes = 2304, kRingBytes = SLOTS * kSlotBytes;
constexpr u32 kSumStride = kRows + 4;  // spreads a warp's stores over all banks

struct Shared {
    uint4 pairs[256][8];
    float nested_code[256];
    union {
        u8 ring[kRingBytes];
        float sums[kBatch][kSumStride];
    } warps[WARPS];
};
static_assert(kThreads == 256, "a thread copies one entry of the nested code");
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must know the size");

__device__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The conditions are predicates: a branch would keep the lookups around it from overlapping.
#define IF_WANTED(instruction) "{.reg .pred p; setp.ne.u32 p, %2, 0; @p " instruction ";}"

__device__ void copy_16(u32 to, const void* from, u32 wanted) {
    asm volatile(IF_WANTED("cp.async.cg.shared.global [%0], [%1], 16")
                 :
                 : "r"(to), "l"(from), "r"(wanted)
                 : "memory");
}

__device__ void copy_4(u32 to, const void* from, u32 wanted) {
    asm volatile(IF_WANTED("cp.async.ca.shared.global [%0], [%1], 4")
                 :
                 : "r"(to), "l"(from), "r"(wanted)
                 : "memory");
}

__device__ void await_oldest_slot() {
    asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 1) : "memory");
    __syncwarp();
}

// Volatile, or the compiler puts it off until the end, and runs out of registers.
__device__ void add_product(float& total, float sum, float scale) {
    asm volatile("fma.rn.f32 %0, %1, %2, %0;" : "+f"(total) : "f"(sum), "f"(scale));
}

// Keeps the assembler from putting a tile's work off for so long that registers spill.
__device__ void end_basic_block(bool never) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p trap;}" ::"r"(u32(never)) : "memory");
}

__device__ void prefetch(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

template <typename T> __device__ T load_shared(u32 address) {
    return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

__device__ uint4 load_matrices(u32 address) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address)
                 : "memory");
    return words;
}

// Indexes the table at `first` by a byte of `word`. The dot product picks, scales and adds at once.
template <typename T> __device__ T look_up(u32 word, int byte, u32 stride, u32 first) {
    u32 address;
    asm("dp4a.u32.u32 %0, %1, %2, %3;"
        : "=r"(address)
        : "r"(word), "r"(stride << 8 * byte), "r"(first));
    return load_shared<T>(address);
}

// One of the four steps through 64 columns. A lane's weights and inputs are neighbours, unlike in
// the instruction's layout: the order along K does not matter as long as both agree.
__device__ uint4 decode(uint4 words, int step, u32 pairs) {
    const u32 upper = step < 2 ? words.x : words.z, lower = step < 2 ? words.y : words.w;
    const int byte = step % 2 * 2;
    return {look_up<u32>(upper, byte, 128, pairs), look_up<u32>(lower, byte, 128, pairs),
            look_up<u32>(upper, byte + 1, 128, pairs), look_up<u32>(lower, byte + 1, 128, pairs)};
}

__device__ void multiply(uint4 weights, uint4 inputs, int step, float4& sums) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w),
          "r"(step % 2 ? inputs.z : inputs.x), "r"(step % 2 ? inputs.w : inputs.y));
}

// Fills a warp's slots. 16-byte pieces are permuted within a row so that reads meet no conflict.
class Feeder {
public:
    __device__ Feeder(const Arguments& a, u32 first_row, u32 first_input, u32 slice, u32 lane)
        : a_(a),
          x_(a.x + size_t(first_input + lane / 16) * COLUMNS + slice * kSlice + lane % 16 * 8),
          packed_(a.packed + size_t(first_row + lane / 8) * (COLUMNS / 2) + slice * 128 +
                  lane % 8 * 16),
          block_((first_row + lane % 16) * (COLUMNS / 64) + slice * 4),
          inputs_left_(a.batch - first_input - lane / 16), lane_(lane), slice_(slice) {}

    __device__ bool has_slice(int turns = 0) const {
        return turns * WARPS < kSlices && slice_ < kSlices - turns * WARPS;
    }

    __device__ void next_slice() {
        slice_ += WARPS, x_ += WARPS * kSlice, packed_ += WARPS * kSlice / 2, block_ += WARPS * 4;
        // Without this, each offset from them gets a register.
        asm("" : "+l"(x_), "+l"(packed_), "+r"(block_));
    }

    // `item` counts from the first of the current slice, and may lie in a later one.
    __device__ void request(u32 slot, int item) const {
        const int turns = item / kItems, within = item % kItems, column = turns * WARPS * kSlice;
        if (within < kInputItems) {
            request_inputs(slot, within / 2 * 8, column + within % 2 * 128, has_slice(turns));
        } else {
            request_weights(slot, 16 * (within - kInputItems), column, has_slice(turns));
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

private:
    __device__ void request_inputs(u32 slot, int first, int column, bool wanted) const {
#pragma unroll
        for (int row = 0; row < 8; row += 2) {
            copy_16(slot + (lane_ ^ lane_ / 16 * 4) * 16 + row * 256,
                    x_ + (first + row) * COLUMNS + column, wanted && first + row < inputs_left_);
        }
    }

    __device__ void request_weights(u32 slot, int first, int column, bool wanted) const {
#pragma unroll
        for (int row = 0; row < 16; row += 4) {
            copy_16(slot + (lane_ ^ lane_ / 8 ^ row % 8) * 16 + row * 128,
                    packed_ + ((first + row) * COLUMNS + column) / 2, wanted);
        }
        const u32 further = (first * COLUMNS + column) / 64;
        if (NESTED) {
            // Half the lanes fetch a row's four codes, and the others the scale of their group.
            const bool is_group = lane_ >= 16;
            const u32 word = (block_ + further) >> (is_group ? a_.group_shift : 2);
            const float* words = is_group ? a_.nested_absmax : a_.absmax;
            copy_4(slot + kScalesAt + lane_ % 16 * 8 + is_group * 4, words + word, wanted);
        } else {
            copy_16(slot + kScalesAt + lane_ * 16, a_.absmax + block_ + further,
                    wanted && lane_ < 16);
        }
    }

    const Arguments& a_;
    const u16* x_;
    const u8* packed_;
    u32 block_;
    int inputs_left_;
    u32 lane_, slice_;
};

__device__ void read_scales(u32 slot, u32 row, u32 code, float offset, float (&scales)[4]) {
    if (NESTED) {
        const uint2 stored = load_shared<uint2>(slot + kScalesAt + row * 8);
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            scales[block] =
                look_up<float>(stored.x, block, 4, code) * __uint_as_float(stored.y) + offset;
        }
    } else {
        const float4 stored = load_shared<float4>(slot + kScalesAt + row * 16);
        scales[0] = stored.x, scales[1] = stored.y, scales[2] = stored.z, scales[3] = stored.w;
    }
}

__device__ float bias_of(const Arguments& a, u32 row) {
    if (!a.bias) return 0;
    if (a.bias_is_float32) return static_cast<const float*>(a.bias)[row];
    float value;
    asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(value) : "h"(static_cast<const u16*>(a.bias)[row]));
    return value;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    four_bit_matmul(const __grid_constant__ Parts parts) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // known to be uniform
    const u32 lane = threadIdx.x % 32, quad = lane / 4;
    // Neighbouring blocks share their weights. The last overlaps its neighbour, to need no mask.
    const u32 groups = (parts.each[0].batch + kBatch - 1) / kBatch;
    u32 which = 0, own_row = blockIdx.x / groups * kRows;
    for (; which + 1 < PARTS && own_row >= parts.each[which].rows; ++which) {
        own_row -= (parts.each[which].rows + kRows - 1) / kRows * kRows;
    }
    const Arguments& a = parts.each[which];
    const u32 first_row = min(own_row, a.rows - kRows), first_input = blockIdx.x % groups * kBatch;
    Feeder feeder(a, first_row, first_input, warp, lane);

    // The previous kernel may still be running, and writing. A prefetch into L2 cannot go stale.
    asm volatile("griddepcontrol.launch_dependents;");
    for (u32 row = warp; row < kRows && lane == 0; row += WARPS) {
        const size_t start = size_t(first_row + row) * COLUMNS;
        prefetch(a.packed + start / 2, kFirstColumns / 2);
        if (!NESTED) prefetch(a.absmax + start / 64, kFirstColumns / 16);
    }
#pragma unroll
    for (u32 turn = 0; turn < 256 * 8 / kThreads; ++turn) {
        const u32 at = turn * kThreads + threadIdx.x, byte = at / 8;
        const u32 pair = a.values[byte / 16] | u32(a.values[byte % 16]) << 16;
        shared.pairs[byte][at % 8] = {pair, pair, pair, pair};
    }
    asm volatile("griddepcontrol.wait;" ::: "memory");

    float offset = 0;
    if (NESTED) {
        copy_4(shared_address(shared.nested_code + threadIdx.x), a.nested_code + threadIdx.x, true);
        offset = *a.nested_offset;
    }
    const u32 ring = shared_address(shared.warps[warp].ring);
#pragma unroll
    for (int ahead = 0; ahead < SLOTS; ++ahead) {
        feeder.request(ring + ahead * kSlotBytes, ahead);
    }
    if (NESTED) await_oldest_slot();
    __syncthreads();

    const u32 pairs = shared_address(shared.pairs) + 4 * lane;
    const u32 code = shared_address(shared.nested_code);
    float4 totals[ROW_TILES][BATCH_TILES] = {};
    u32 slot = ring;
#pragma unroll 1
    for (; feeder.has_slice(); feeder.next_slice()) {
        const auto refill = [&](int item) {
            __syncwarp();
            feeder.request(slot, item + SLOTS);
            slot = slot + kSlotBytes == ring + kRingBytes ? ring : slot + kSlotBytes;
        };

        uint4 inputs[8][BATCH_TILES];
#pragma unroll
        for (int item = 0; item < kInputItems; ++item) {
            await_oldest_slot();
            // Rows past the batch hold leftovers, which reach only sums that are never stored.
#pragma unroll
            for (u32 part = 0; part < 4; ++part) {
                const u32 piece = (4 * part + lane % 4) ^ 4 * (quad % 2);
                inputs[item % 2 * 4 + part][item / 2] =
                    load_shared<uint4>(slot + quad * 256 + piece * 16);
            }
            refill(item);
        }

#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile) {
            await_oldest_slot();
            uint4 words[4];
            float upper_scales[4], lower_scales[4];
#pragma unroll
            for (u32 block = 0; block < 4; ++block) {
                words[block] = load_matrices(slot + lane % 16 * 128 +
                                             ((2 * block + lane / 16) ^ lane % 8) * 16);
            }
            read_scales(slot, quad, code, offset, upper_scales);
            read_scales(slot, quad + 8, code, offset, lower_scales);
            refill(kInputItems + tile);
            uint4 weights[4][4];
#pragma unroll
            for (int step = 0; step < 4; ++step) {
#pragma unroll
                for (int block = 0; block < 4; ++block)
                    weights[block][step] = decode(words[block], step, pairs);
            }
#pragma unroll
            for (int part = 0; part < BATCH_TILES; ++part) {
#pragma unroll
                for (int block = 0; block < 4; ++block) {
                    float4 sums = {};
#pragma unroll
                    for (int step = 0; step < 4; ++step) {
                        multiply(weights[block][step], inputs[2 * block + step / 2][part], step,
                                 sums);
                    }
                    float4& total = totals[tile][part];
                    add_product(total.x, sums.x, upper_scales[block]);
                    add_product(total.y, sums.y, upper_scales[block]);
                    add_product(total.z, sums.z, lower_scales[block]);
                    add_product(total.w, sums.w, lower_scales[block]);
                }
            }
            end_basic_block(a.rows == tile);
        }
    }

    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
#pragma unroll
        for (int part = 0; part < BATCH_TILES; ++part) {
            float* sums = &shared.warps[warp].sums[8 * part + 2 * (lane % 4)][16 * tile + quad];
            const float4 total = totals[tile][part];
            sums[0] = total.x;
            sums[kSumStride] = total.y;
            sums[8] = total.z;
            sums[kSumStride + 8] = total.w;
        }
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < min(kBatch, a.batch - first_input) * kRows; at += kThreads) {
        const u32 input = at / kRows, row = first_row + at % kRows;
        float total = bias_of(a, row);
#pragma unroll
        for (int from = 0; from < WARPS; ++from)
            total += shared.warps[from].sums[input][at % kRows];
        u16 rounded;
        asm("cvt.rn." ELEMENT ".f32 %0, %1;" : "=h"(rounded) : "f"(total));
        if (row >= own_row) a.out[size_t(first_input + input) * a.rows + row] = rounded;
    }
}
