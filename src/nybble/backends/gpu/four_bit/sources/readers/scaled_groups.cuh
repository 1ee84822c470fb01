// The reader of weights in groups that scales the weights, in 16 bits, and not their sums.
//
// That takes fewer registers if the groups are small or the batch is large. A lane's word of codes
// lies in one group. A tile's HIGH_BITS, beyond four, take a slot of their own. Groups of 16 have
// only scales, and no group has a zero point and an offset.

constexpr bool kIsCentered = IS_FLOAT || (BITS == 8 && ZERO_POINT == 128 && !HAS_ZERO_POINTS);
// Levels are divided by this, so that a scale has the size of a weight, and fits float16.
constexpr int kMiddle =
    kIsCentered && (BITS == 4 || ELEMENT[0] == 'b') ? 1 : 1 << (BITS + HIGH_BITS - 1);
// Of a row's high bits for a slice, and how far apart rows are in a slot, to be in other banks.
constexpr u32 kHighBytes = 32 * HIGH_BITS, kHighPitch = kHighBytes + 16;

class Reader : public GroupReader {
public:
    struct Codes {
        PlainReader::Codes low;
        u32 high[2][4];  // for each row and block: a byte for each half of the lane's two words
    };

    // For each row and each half of the lane's block: the two scales, or one and what goes with it.
    struct Scales {
        u32 pairs[2][2];
    };

    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables& tables)
        : part_(parts[team]), stored_(part_, first_row, slice),
          slice_((first_row + threadIdx.x % 32 / 2) * kSlices + slice),
          pairs_(shared_address(tables.pairs) + threadIdx.x % 32 * 4) {}

    __device__ void request(Copier& copier, u32 slot, u32 further, bool wanted) const {
#pragma unroll
        for (int turn = 0; turn < HIGH_BITS; ++turn) {
            const u32 byte = 32 * turn + threadIdx.x % 2 * 16;
            const u8* from = part_.high_bits + size_t(slice_) * kHighBytes + byte;
            copier.copy_16(turn, slot + threadIdx.x % 32 / 2 * kHighPitch + byte,
                           from + further / 8 * HIGH_BITS, wanted);
        }
    }

    __device__ void next_slice() { stored_.next_slice(), slice_ += kTeam; }

    __device__ static void read_codes(u32 slot, int half, Codes& codes) {
        if (half == 0 || BITS == 8) return PlainReader::read_codes(slot, half, codes.low);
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

    __device__ void decode_block(const Codes& codes, const Scales& scales, int block,
                                 uint4 (&weights)[4]) const {
        u32 factors[2];
#pragma unroll
        for (int word = 0; word < 2; ++word) {
            const auto of_row = [&](int row) {
                if (word < kOwn) factors[row] = __shfl_sync(~0u, scales.pairs[row][word], block, 4);
                const auto pair = [&](int at) {
                    return weights_of(levels_of(codes, row, block, word, at), factors[row]);
                };
                return uint4{pair(0), pair(1), pair(2), pair(3)};
            };
            const uint4 upper = of_row(0), lower = of_row(1);
            weights[2 * word] = {upper.x, lower.x, upper.y, lower.y};
            weights[2 * word + 1] = {upper.z, lower.z, upper.w, lower.w};
        }
    }

    __device__ void add_tile(Codes& codes, const Scales& scales, const Inputs& held,
                             float4 (&totals)[BATCH_TILES], int tile) const {
        add_decoded(*this, codes, scales, held, totals);
        end_basic_block(int(part_.rows) == tile - 32);
    }

private:
    // A nibble goes into a float whose last bit counts one.
    static constexpr int kLevelOfZero = BITS == 8 ? -128 : ELEMENT[0] == 'b' ? 128 : 1024;

    __device__ static float shift_for(float zero) {
        return IS_FLOAT ? 0 : (kLevelOfZero + zero) * (-1.0f / kMiddle);
    }

    __device__ u32 levels_of(const Codes& codes, int row, int block, int word, int at) const {
        const uint4 four = codes.low[BITS == 8 ? 2 * block + word : block];
        const bool is_second = BITS == 8 ? at / 2 : word;
        const u32 own = is_second ? (row ? four.w : four.z) : (row ? four.y : four.x);
        if (BITS == 8) return pair_of_bytes(own, at % 2);
        if (IS_FLOAT) return look_up<u32>(own, at, 128, pairs_);
        const u32 low =
            with_bits(ELEMENT[0] == 'b' ? 0x43004300 : 0x64006400, own, 4 * at, 0, 0xF000F);
        if (!HIGH_BITS) return low;
        return with_bits(low, codes.high[row][block], 8 * word + HIGH_BITS * at, 4,
                         0x10001 * ((1 << HIGH_BITS) - 1));
    }

    __device__ static u32 weights_of(u32 levels, u32 factors) {
        const u32 other = half_twice(factors, 1);
        const u32 scale = GROUP == 16 ? permute(factors, 0, threadIdx.x % 4 >= 2 ? 0x3232 : 0x1010)
                                      : half_twice(factors, 0);
        const u32 shift =
            HAS_ZERO_POINTS ? other : twice(shift_for(ZERO_POINT + (OFFSETS ? kMiddle : 0)));
        if (kMiddle > 1) levels = multiply_add(levels, twice(1.0f / kMiddle), shift);
        return multiply_add(levels, scale, OFFSETS ? other : 0);
    }

    const Part& part_;
    GroupScales stored_;
    u32 slice_;  // counted over all rows
    u32 pairs_;
};
