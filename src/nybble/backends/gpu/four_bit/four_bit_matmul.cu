// out[m, n] = sum over k of x[m, k] * W[n, k] + bias[n], for a packed 4-bit W and a small batch.
//
// A block owns ROW_TILES * 16 rows of W and BATCH_TILES * 8 of x, and deals slices of K out to its
// warps. Each warp streams its slices through a ring in shared memory, with no barrier: first x,
// which it then holds in registers, and then each tile of W. A stored byte becomes a register of
// the tensor cores' left operand by one lookup, in a table that has a copy in every bank. The sums
// of each 64 weights are scaled in float32, and the warps' totals are added in a fixed order.
//
// One launch serves PARTS weights that have the same input, and deals its blocks out to them. With
// an ACTIVATION (1: SiLU, 2: GELU) there are two, and each block gives half of its warps to each.
// With a NORM (1: plain, 2: one is added to its weight), x is multiplied by the norm's weight as it
// is read, and the sums by the inverse of its RMS. A residual is added last.
//
// With CHOSEN, the one part is a stack of experts. The batch then counts pairs of a token and its
// choice, and a block takes one pair.
//
// The host also defines NESTED, COLUMNS, ROW_TILES, BATCH_TILES, WARPS,
// SLOTS and SHARED_BYTES.

#define STARTS_EARLY (__CUDA_ARCH__ == 900)

struct Part {
    const u8* packed;
    const float* absmax;  // or four codes in each
    const float* nested_absmax;
    const float* nested_code;
    const float* nested_offset;
    const void* bias;
    u32 rows, first_output, bias_is_float32;
};

struct Arguments {
    const u16* x;
    u16* out;
    const u16* norm;
    const u16* residual;
    const long long* choices;
    u32 batch, outputs, group_shift, experts, share;  // `share` pairs have the same input
    float eps, factor;
    u16 values[16];
    Part parts[PARTS];
};

constexpr u32 kThreads = 32 * WARPS, kRows = 16 * ROW_TILES, kBatch = 8 * BATCH_TILES;
constexpr u32 kTeams = ACTIVATION ? 2 : 1, kTeam = WARPS / kTeams;  // a team shares a weight
constexpr u32 kSlice = 256, kSlices = COLUMNS / kSlice;
constexpr u32 kFirstColumns = kSlices < kTeam ? COLUMNS : kTeam * kSlice;
// A slot holds 16 rows of a slice of W with their scales, or half a slice of 8 rows of x.
constexpr int kInputItems = 2 * BATCH_TILES, kItems = kInputItems + ROW_TILES;
constexpr u32 kScalesAt = 2048, kSlotBytes = 2304, kRingBytes = SLOTS * kSlotBytes;
constexpr u32 kSumStride = kRows + 4;  // spreads a warp's stores over all banks

union Shared {
    struct {
        uint4 pairs[256][8];
        float nested_code[2][256];
        u8 rings[WARPS][kRingBytes];
    };
    float sums[WARPS][kBatch][kSumStride];  // after the last row comes the sum of x's squares
};
static_assert(kThreads == 256, "a thread copies one entry of the nested code");
static_assert(!NORM || BATCH_TILES == 1, "there are squares for one tile of inputs");
static_assert(sizeof(Shared) == SHARED_BYTES, "the host must know the size");

__device__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The conditions are predicates: a branch would keep the lookups around it from overlapping.
#define IF_WANTED(instruction) "{.reg .pred p; setp.ne.u32 p, %2, 0; @p " instruction ";}"

#if IS_TURING
// It has no asynchronous copy, and room for one slot. The copies of two items wait in registers.
constexpr int kAhead = 2;

class Copier {
public:
    __device__ void copy_16(int index, u32 to, const void* from, bool wanted) {
        if (wanted) newer_[index].data = __ldg(static_cast<const uint4*>(from));
        newer_[index].to = wanted ? to : 0;
    }

    __device__ void copy_4(int index, u32 to, const void* from, bool wanted) {
        if (wanted) newer_[index].data.x = __ldg(static_cast<const u32*>(from));
        newer_[index].to = wanted ? to : 0;
    }

    // In unrolled code this only renames registers.
    __device__ void begin_slot() {
#pragma unroll
        for (int index = 0; index < 5; ++index) {
            const Copy spent = older_[index];
            older_[index] = newer_[index];
            newer_[index] = {spent.data, 0};
        }
    }

    __device__ void end_slot() {}

    __device__ void await_oldest_slot() {
#pragma unroll
        for (int index = 0; index < 5; ++index) {
            const Copy& copy = older_[index];
            void* to = __cvta_shared_to_generic(copy.to);
            if (copy.to && NESTED && index == 4) *static_cast<u32*>(to) = copy.data.x;
            if (copy.to && !(NESTED && index == 4)) *static_cast<uint4*>(to) = copy.data;
        }
        __syncwarp();
    }

private:
    struct Copy {
        uint4 data;
        u32 to;  // 0 is the table's address, so it can mean that nothing waits
    } older_[5] = {}, newer_[5] = {};
};
#else
constexpr int kAhead = SLOTS;

struct Copier {
    __device__ void begin_slot() {}

    __device__ void copy_16(int, u32 to, const void* from, u32 wanted) {
        asm volatile(IF_WANTED("cp.async.cg.shared.global [%0], [%1], 16")
                     :
                     : "r"(to), "l"(from), "r"(wanted)
                     : "memory");
    }

    __device__ void copy_4(int, u32 to, const void* from, u32 wanted) {
        asm volatile(IF_WANTED("cp.async.ca.shared.global [%0], [%1], 4")
                     :
                     : "r"(to), "l"(from), "r"(wanted)
                     : "memory");
    }

    __device__ void end_slot() { asm volatile("cp.async.commit_group;" ::: "memory"); }

    __device__ void await_oldest_slot() {
        asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 1) : "memory");
        __syncwarp();
    }
};
#endif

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

// Fills a warp's slots. 16-byte pieces are permuted within a row so that reads meet no conflict.
class Feeder : public Copier {
public:
    __device__ Feeder(const Arguments& a, const Part& part, u32 first_row, u32 first_input,
                      u32 inputs, u32 slice, u32 lane)
        : a_(a), part_(part),
          x_(a.x + size_t(first_input + lane / 16) * COLUMNS + slice * kSlice + lane % 16 * 8),
          packed_(part.packed + size_t(first_row + lane / 8) * (COLUMNS / 2) + slice * 128 +
                  lane % 8 * 16),
          block_((first_row + lane % 16) * (COLUMNS / 64) + slice * 4),
          inputs_left_(inputs - lane / 16), lane_(lane), slice_(slice) {}

    __device__ u32 first_column() const { return slice_ * kSlice; }

    __device__ bool has_slice(int turns = 0) const {
        return turns * kTeam < kSlices && slice_ < kSlices - turns * kTeam;
    }

    __device__ void next_slice() {
        slice_ += kTeam, x_ += kTeam * kSlice, packed_ += kTeam * kSlice / 2, block_ += kTeam * 4;
        // Without this, each offset from them gets a register.
        asm("" : "+l"(x_), "+l"(packed_), "+r"(block_));
    }

    // `item` counts from the first of the current slice, and may lie in a later one.
    __device__ void request(u32 slot, int item) {
        const int turns = item / kItems, within = item % kItems, column = turns * kTeam * kSlice;
        begin_slot();
        if (within < kInputItems) {
            request_inputs(slot, within / 2 * 8, column + within % 2 * 128, has_slice(turns));
        } else {
            request_weights(slot, 16 * (within - kInputItems), column, has_slice(turns));
        }
        end_slot();
    }

private:
    __device__ void request_inputs(u32 slot, int first, int column, bool wanted) {
#pragma unroll
        for (int row = 0; row < 8; row += 2) {
            copy_16(row / 2, slot + (lane_ ^ lane_ / 16 * 4) * 16 + row * 256,
                    x_ + (first + row) * COLUMNS + column, wanted && first + row < inputs_left_);
        }
    }

    __device__ void request_weights(u32 slot, int first, int column, bool wanted) {
#pragma unroll
        for (int row = 0; row < 16; row += 4) {
            copy_16(row / 4, slot + (lane_ ^ lane_ / 8 ^ row % 8) * 16 + row * 128,
                    packed_ + ((first + row) * COLUMNS + column) / 2, wanted);
        }
        const u32 further = (first * COLUMNS + column) / 64;
        if (NESTED) {
            // Half the lanes fetch a row's four codes, and the others the scale of their group.
            const bool is_group = lane_ >= 16;
            const u32 word = (block_ + further) >> (is_group ? a_.group_shift : 2);
            const float* words = is_group ? part_.nested_absmax : part_.absmax;
            copy_4(4, slot + kScalesAt + lane_ % 16 * 8 + is_group * 4, words + word, wanted);
        } else {
            copy_16(4, slot + kScalesAt + lane_ * 16, part_.absmax + block_ + further,
                    wanted && lane_ < 16);
        }
    }

    const Arguments& a_;
    const Part& part_;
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

__device__ float activated(float x) {
    // (1 + tanh(z)) / 2 is sigmoid(2 z), and the first constant is 2 sqrt(2 / pi).
    const float z = ACTIVATION == 2 ? 1.5957691216057308f * (x + 0.044715f * x * x * x) : x;
    return x / (1 + __expf(-z));
}

__device__ float team_sum(const Shared& shared, u32 team, u32 input, u32 place) {
    float total = 0;
#pragma unroll
    for (u32 member = 0; member < kTeam; ++member)
        total += shared.sums[team * kTeam + member][input][place];
    return total;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    four_bit_matmul(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // known to be uniform
    const u32 lane = threadIdx.x % 32, quad = lane / 4, team = ACTIVATION ? warp / kTeam : 0;
    // Neighbouring blocks share their weights. The last overlaps its neighbour, to need no mask.
    constexpr u32 kInputs = CHOSEN ? 1 : kBatch;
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
        prefetch(own.packed + start / 2, kFirstColumns / 2);
        if (!NESTED) prefetch(own.absmax + start / 64, kFirstColumns / 16);
    }
    if (NORM && threadIdx.x == 0 && blockIdx.x < 2) prefetch(a.norm, 2 * COLUMNS);
#pragma unroll
    for (u32 turn = 0; turn < 256 * 8 / kThreads; ++turn) {
        const u32 at = turn * kThreads + threadIdx.x, byte = at / 8;
        const u32 pair = a.values[byte / 16] | u32(a.values[byte % 16]) << 16;
        shared.pairs[byte][at % 8] = {pair, pair, pair, pair};
    }
#if STARTS_EARLY
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif

    const long long choice = CHOSEN ? a.choices[first_input] : 0;
    const bool is_known = !CHOSEN || (choice >= 0 && choice < a.experts);
    const u32 above = is_known ? u32(choice) * own.rows : 0;  // the rows of other experts
    Feeder feeder(a, own, above + first_row, CHOSEN ? first_input / a.share : first_input, inputs,
                  warp % kTeam, lane);
    float offset = 0, entries[kTeams];
    if (NESTED) {
        offset = *own.nested_offset;
#pragma unroll
        for (u32 each = 0; each < kTeams; ++each)
            entries[each] = a.parts[which + each].nested_code[threadIdx.x];
    }
    const u32 ring = shared_address(shared.rings[warp]);
#pragma unroll
    for (int ahead = 0; ahead < kAhead; ++ahead) {
        feeder.request(ring + ahead % SLOTS * kSlotBytes, ahead);
    }
#pragma unroll
    for (u32 each = 0; NESTED && each < kTeams; ++each)
        shared.nested_code[each][threadIdx.x] = entries[each];
    __syncthreads();

    const u32 pairs = shared_address(shared.pairs) + 4 * lane;
    const u32 code = shared_address(shared.nested_code[team]);
    float4 squares = {};
    float4 totals[ROW_TILES][BATCH_TILES] = {};
    u32 slot = ring;
#pragma unroll 1
    for (; feeder.has_slice(); feeder.next_slice()) {
        const auto refill = [&](int item) {
            __syncwarp();
            feeder.request(slot, item + kAhead);
            slot = slot + kSlotBytes == ring + kRingBytes ? ring : slot + kSlotBytes;
        };

        uint4 held[8][BATCH_TILES], factors[8];
#pragma unroll
        for (int piece = 0; NORM && piece < 8; ++piece) {
            const u32 column = feeder.first_column() + 32 * piece + lane % 4 * 8;
            factors[piece] = *reinterpret_cast<const uint4*>(a.norm + column);
        }
#pragma unroll
        for (int item = 0; item < kInputItems; ++item) {
            feeder.await_oldest_slot();
            // Rows past the batch hold leftovers, which reach only sums that are never stored.
#pragma unroll
            for (u32 part = 0; part < 4; ++part) {
                const u32 piece = (4 * part + lane % 4) ^ 4 * (quad % 2);
                held[item % 2 * 4 + part][item / 2] =
                    load_shared<uint4>(slot + quad * 256 + piece * 16);
            }
            refill(item);
        }
#pragma unroll
        for (int piece = 0; NORM && piece < 8; ++piece)
            apply_norm(held[piece][0], factors[piece], squares);

#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile) {
            feeder.await_oldest_slot();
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
            // Decoding far ahead hides the lookups' latency, if there are registers for it.
            constexpr int kBlocks = BATCH_TILES < 4 ? 4 : 1;
#pragma unroll
            for (int first = 0; first < 4; first += kBlocks) {
                uint4 weights[kBlocks][4];
#pragma unroll
                for (int at = 0; at < 4 * kBlocks; ++at) {
                    const int step = at / kBlocks, block = at % kBlocks;
                    weights[block][step] = decode(words[first + block], step, pairs);
                }
#pragma unroll
                for (int at = 0; at < BATCH_TILES * kBlocks; ++at) {
                    const int part = at / kBlocks, block = first + at % kBlocks;
                    float4 sums = {};
#pragma unroll
                    for (int step = 0; step < 4; ++step) {
                        multiply(weights[block - first][step], held[2 * block + step / 2][part],
                                 step, sums);
                    }
                    float4& total = totals[tile][part];
                    add_product(total.x, sums.x, upper_scales[block]);
                    add_product(total.y, sums.y, upper_scales[block]);
                    add_product(total.z, sums.z, lower_scales[block]);
                    add_product(total.w, sums.w, lower_scales[block]);
                }
                end_basic_block(int(own.rows) == 4 * tile + first - 32);
            }
        }
    }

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
