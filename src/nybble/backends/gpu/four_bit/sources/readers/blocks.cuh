// The reader of bitsandbytes' formats, with blocks of 64. Their scales come through the ring.
//
// The host defines NESTED.

using Part = PartWith<BlockScales>;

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

class Reader : public PlainReader {
public:
    using Scales = FourScales;

    __device__ static void prefetch_scales(const Part& part, size_t first_weight, u32 count) {
        if (!NESTED) prefetch(part.absmax + first_weight / 64, count / 16);
    }

    __device__ static void fill(Tables& tables, const u32 (&planes)[2][4]) {
        fill_pairs(tables, planes, false);
    }

    // `parts` are those of the block's teams.
    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables& tables)
        : part_(parts[team]), block_((first_row + threadIdx.x % 16) * (COLUMNS / 64) + slice * 4),
          pairs_(shared_address(tables.pairs) + threadIdx.x % 32 * 4),
          code_(shared_address(tables.nested_code[team])),
          offset_(NESTED ? *part_.nested_offset : 0) {
#pragma unroll
        for (u32 each = 0; NESTED && each < kTeams; ++each)
            entries_[each] = parts[each].nested_code[threadIdx.x % 256];
    }

    // It comes after the first requests, so that those do not wait for the constructor's loads.
    __device__ void finish(Tables& tables) const {
#pragma unroll
        for (u32 each = 0; NESTED && each < kTeams && threadIdx.x < 256; ++each)
            tables.nested_code[each][threadIdx.x] = entries_[each];
    }

    // `further` counts the weights from the start of the current slice.
    __device__ void request(Copier& copier, u32 slot, u32 further, bool wanted) const {
        const u32 lane = threadIdx.x % 32, block = block_ + further / 64;
        if (NESTED) {
            // Half the lanes fetch a row's four codes, and the others the scale of their group.
            const bool is_group = lane >= 16;
            const float* words = is_group ? part_.nested_absmax : part_.absmax;
            copier.copy_4(4, slot + kScalesAt + lane % 16 * 8 + is_group * 4,
                          words + (block >> (is_group ? part_.group_shift : 2)), wanted);
        } else {
            copier.copy_16(4, slot + kScalesAt + lane * 16, part_.absmax + block_ + further / 64,
                           wanted && lane < 16);
        }
    }

    __device__ void next_slice() {
        block_ += kTeam * 4;
        asm("" : "+r"(block_));  // without this, each offset from it gets a register
    }

    __device__ Scales scales_in(u32 slot, int, bool) const {
        Scales scales;
        read_row(slot, threadIdx.x % 32 / 4, scales.upper);
        read_row(slot, threadIdx.x % 32 / 4 + 8, scales.lower);
        return scales;
    }

    __device__ void add_tile(const Codes& words, const Scales& scales, const Inputs& held,
                             float4 (&totals)[BATCH_TILES], int tile) const {
        // Decoding far ahead hides the lookups' latency, if there are registers for it.
        constexpr int kBlocks = BATCH_TILES < 4 ? 4 : 1;
#pragma unroll
        for (int first = 0; first < 4; first += kBlocks) {
            uint4 weights[kBlocks][4];
#pragma unroll
            for (int at = 0; at < 4 * kBlocks; ++at) {
                const int step = at / kBlocks, block = at % kBlocks;
                weights[block][step] = decode(words[first + block], step, pairs_);
            }
#pragma unroll
            for (int at = 0; at < BATCH_TILES * kBlocks; ++at) {
                const int part = at / kBlocks, block = first + at % kBlocks;
                float4 sums = {};
#pragma unroll
                for (int step = 0; step < 4; ++step) {
                    const uint4 piece = held[(2 * block + step / 2) % kPieces][part];
                    multiply(weights[block - first][step], piece, step, sums);
                }
                scales.add(totals[part], sums, block);
            }
            end_basic_block(int(part_.rows) == 4 * tile + first - 32);
        }
    }

    __device__ void decode_block(const Codes& words, const Scales& scales, int block,
                                 uint4 (&weights)[4]) const {
        const u32 upper = twice(scales.upper[block]), lower = twice(scales.lower[block]);
#pragma unroll
        for (int step = 0; step < 4; ++step)
            weights[step] = scaled(decode(words[block], step, pairs_), upper, lower);
    }

private:
    __device__ void read_row(u32 slot, u32 row, float (&scales)[4]) const {
        const int own = threadIdx.x % 4;
        if (NESTED) {
            const uint2 stored = load_shared<uint2>(slot + kScalesAt + row * 8);
#pragma unroll
            for (int block = 0; block < (SINGLE ? 1 : 4); ++block) {
                const float entry = look_up<float>(stored.x, SINGLE ? own : block, 4, code_);
                scales[block] = entry * __uint_as_float(stored.y) + offset_;
            }
        } else if (SINGLE) {
            scales[0] = load_shared<float>(slot + kScalesAt + row * 16 + own * 4);
        } else {
            const float4 stored = load_shared<float4>(slot + kScalesAt + row * 16);
            scales[0] = stored.x, scales[1] = stored.y, scales[2] = stored.z, scales[3] = stored.w;
        }
    }

    const Part& part_;
    u32 block_, pairs_, code_;
    float offset_, entries_[kTeams];
};
