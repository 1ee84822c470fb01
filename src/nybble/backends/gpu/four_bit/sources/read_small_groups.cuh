// The reader of whole numbers of 4 bits and HIGH_BITS more, in groups of 16 or 32.
//
// Scaling the sums of so many groups would take more registers than there are. A lane's word of
// codes lies in one group, so it scales the weights instead, in 16 bits. A tile's high bits take a
// slot of their own. Groups of 16 have only scales, and no group has a zero point and an offset.

constexpr int kMiddle = 8 << HIGH_BITS;
// Of a row's high bits for a slice, and how far apart rows are in a slot, to be in other banks.
constexpr u32 kHighBytes = 32 * HIGH_BITS, kHighPitch = kHighBytes + 16;

class Reader {
public:
    struct Codes {
        PlainCodes::Codes low;
        u32 high[2][4];  // for each row and block: a byte for each half of the lane's two words
    };

    // For each row and each half of the lane's block: the two scales, or one and what goes with it.
    struct Scales {
        u32 pairs[2][2];
    };

    __device__ static void prefetch_scales(const Part&, size_t, u32) {}

    __device__ static void fill(Tables&, const u32 (&)[2][4]) {}

    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables&)
        : part_(parts[team]), stored_(part_, first_row, slice),
          slice_((first_row + threadIdx.x % 32 / 2) * kSlices + slice) {}

    __device__ void finish(Tables&) const {}

    __device__ void request(Copier& copier, u32 slot, u32 further, bool wanted) const {
#pragma unroll
        for (int turn = 0; turn < HIGH_BITS; ++turn) {
            const u32 byte = 32 * turn + threadIdx.x % 2 * 16;
            const u8* from = part_.high_bits + size_t(slice_) * kHighBytes + byte;
            copier.copy_16(turn, slot + threadIdx.x % 32 / 2 * kHighPitch + byte,
                           from + further / 8 * HIGH_BITS, wanted);
        }
    }

    __device__ void begin_slice(Inputs& held) const {
#pragma unroll
        for (int at = 0; at < kPieces * BATCH_TILES; ++at) {
            uint4& x = held[at % kPieces][at / kPieces];
            x = paired_like_nibbles(x);
        }
    }

    __device__ void next_slice() { stored_.next_slice(), slice_ += kTeam; }

    __device__ static void read_codes(u32 slot, int half, Codes& codes) {
        if (half == 0) return PlainCodes::read_codes(slot, 0, codes.low);
        const u32 quad = threadIdx.x % 32 / 4, own = threadIdx.x % 4;
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            const u32 from = slot + (quad + at / 4 * 8) * kHighPitch + at % 4 * 8 * HIGH_BITS;
            u32& both = codes.high[at / 4][at % 4];
            if (HIGH_BITS == 2) {
                const u32 first = from + own / 2 * 4;
                both = permute(load_shared<u32>(first), load_shared<u32>(first + 8),
                               own % 2 ? 0x7362 : 0x5140);
            } else {
                const uint2 words = load_shared<uint2>(from);
                both = permute(words.x, words.y, 0x4040 + 0x1111 * own);
                both = permute(both, both >> 4, 0x7610);
            }
        }
    }

    __device__ Scales scales_in(u32, int tile, bool has_next_slice) {
        Scales scales;
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            const BlockOfGroups& row = stored_.rows[at / 2];
            const int group = at % 2 * kOwn / 2;
            const float scale = row.scale(group) * kMiddle;
            const float other = GROUP == 16 ? row.scale(group + 1) * kMiddle
                                : OFFSETS   ? row.offset(group) + scale
                                            : shift_for(row.zero(group));
            scales.pairs[at / 2][at % 2] = rounded_pair(scale, other);
        }
        stored_.load_after(tile, has_next_slice);
        return scales;
    }

    __device__ void add_tile(const Codes& codes, const Scales& scales, const Inputs& held,
                             float4 (&totals)[BATCH_TILES], int tile) const {
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            float4 own[BATCH_TILES] = {};
            float4(&sums)[BATCH_TILES] = SINGLE ? own : totals;
#pragma unroll
            for (int word = 0; word < 2; ++word) {
                const uint4 low = codes.low[block];
                const auto of_row = [&](int row, u32 nibbles) {
                    const u32 factors = __shfl_sync(~0u, scales.pairs[row][word], block, 4);
                    return decoded(nibbles, codes.high[row][block], 8 * word, factors);
                };
                const uint4 upper = of_row(0, word ? low.z : low.x),
                            lower = of_row(1, word ? low.w : low.y);
#pragma unroll
                for (int part = 0; part < BATCH_TILES; ++part) {
                    const uint4 x = held[(2 * block + word) % kPieces][part];
                    multiply({upper.x, lower.x, upper.y, lower.y}, x, 0, sums[part]);
                    multiply({upper.z, lower.z, upper.w, lower.w}, x, 1, sums[part]);
                }
            }
            if (SINGLE && threadIdx.x % 4 == block)
                totals[0].x += own[0].x, totals[0].z += own[0].z;
        }
        end_basic_block(int(part_.rows) == tile - 32);
    }

private:
    // In the floats from this one on, the last bit counts one.
    static constexpr int kFirstWhole = ELEMENT[0] == 'b' ? 128 : 1024;

    // Levels are divided by kMiddle, so that a scale has the size of a weight, and fits float16.
    __device__ static float shift_for(float zero) {
        return (kFirstWhole + zero) * (-1.0f / kMiddle);
    }

    __device__ static uint4 decoded(u32 nibbles, u32 high, int first_high, u32 factors) {
        const u32 other = permute(factors, 0, 0x3232);
        const u32 scale =
            permute(factors, 0, GROUP == 16 && threadIdx.x % 4 >= 2 ? 0x3232 : 0x1010);
        const u32 shift =
            HAS_ZERO_POINTS ? other : twice(shift_for(ZERO_POINT + (OFFSETS ? kMiddle : 0)));
        const auto pair = [&](int at) {
            u32 both =
                with_bits(ELEMENT[0] == 'b' ? 0x43004300 : 0x64006400, nibbles, 4 * at, 0, 0xF000F);
            if (HIGH_BITS)
                both = with_bits(both, high, first_high + HIGH_BITS * at, 4,
                                 0x10001 * (kMiddle / 8 - 1));
            return multiply_add(multiply_add(both, twice(1.0f / kMiddle), shift), scale,
                                OFFSETS ? other : 0);
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    const Part& part_;
    GroupScales stored_;
    u32 slice_;  // counted over all rows
};
