// The reader of codes with a scale for each GROUP of columns, as in `formats/groups.py`.
//
// A group's sum is scale * (levels . x) + shift * (the sum of x), where the shift comes from its
// zero point and its offset. A whole number needs no table: 4 bits in the fraction of a float 16
// give the level 16 + code, and 8 bits likewise give code - 128.

constexpr int kSpan = SINGLE || GROUP % 128 ? 64 / kOwn : 128;  // columns that are scaled at once
constexpr int kSpans = SINGLE ? 1 : kSlice / kSpan;

constexpr int kLevelOfZero = BITS == 4 ? 16 : -128;
constexpr bool kHasOwnShifts = HAS_ZERO_POINTS || OFFSETS;
constexpr bool kHasShifts = !IS_FLOAT && (kHasOwnShifts || kLevelOfZero + ZERO_POINT != 0);

class Reader : public GroupReader {
public:
    struct Factors {
        float scale, shift;
    };

    struct Scales {
        Factors upper[kOwn], lower[kOwn];
    };

    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables& tables)
        : part_(parts[team]), stored_(part_, first_row, slice),
          pairs_(shared_address(tables.pairs) + threadIdx.x % 32 * 4) {}

    __device__ void begin_slice(Inputs& held) {
        // The two columns of a block each take one of its groups.
#pragma unroll
        for (int at = 0; SINGLE && kOwn == 2 && at < kPieces; ++at) {
            if (threadIdx.x / 4 % 2 != at) held[at][0] = {};
        }
        constexpr u32 kOnes = ELEMENT[0] == 'b' ? 0x3F803F80 : 0x3C003C00;
        constexpr int kSteps = 2 * kPieces / kSpans;
#pragma unroll
        for (int at = 0; kHasShifts && at < kSpans * BATCH_TILES; ++at) {
            float4 sums = {};
#pragma unroll
            for (int step = at % kSpans * kSteps; step < (at % kSpans + 1) * kSteps; ++step)
                multiply({kOnes, kOnes, kOnes, kOnes}, held[step / 2][at / kSpans], step, sums);
            input_sums_[at % kSpans][at / kSpans] = {sums.x, sums.y};
        }
    }

    __device__ void next_slice() { stored_.next_slice(); }

    __device__ Scales scales_in(u32, int tile, bool has_next_slice) {
        Scales scales;
#pragma unroll
        for (int at = 0; at < kOwn; ++at)
            scales.upper[at] = factors_of(stored_.rows[0], at),
            scales.lower[at] = factors_of(stored_.rows[1], at);
        stored_.load_after(tile, has_next_slice);
        return scales;
    }

    __device__ void add_tile(const Codes& words, const Scales& scales, const Inputs& held,
                             float4 (&totals)[BATCH_TILES], int tile) const {
        constexpr int kSteps = SINGLE ? 4 : kSpan / 16;
        float4 own = {};
#pragma unroll
        for (int span = 0; span < 16 / kSteps; ++span) {
            float4 sums[BATCH_TILES] = {};
#pragma unroll
            for (int step = span * kSteps; step < (span + 1) * kSteps; ++step) {
                const uint4 weights = BITS == 4
                                          ? of_nibbles(words[step / 4], step % 4)
                                          : of_bytes(words[step / 2 % (4 * kTileItems)], step % 2);
#pragma unroll
                for (int part = 0; part < BATCH_TILES; ++part)
                    multiply(weights, held[step / 2 % kPieces][part], step, sums[part]);
            }
            if (SINGLE) {
                own = threadIdx.x % 4 == span ? sums[0] : own;
                continue;
            }
            const int block = span * kSpan / 64;
            const Factors upper = from_lane(scales.upper[span % kOwn], block),
                          lower = from_lane(scales.lower[span % kOwn], block);
#pragma unroll
            for (int part = 0; part < BATCH_TILES; ++part) {
                const float2 x = input_sums_[span % kSpans][part];
                add(totals[part].x, sums[part].x, x.x, upper),
                    add(totals[part].y, sums[part].y, x.y, upper);
                add(totals[part].z, sums[part].z, x.x, lower),
                    add(totals[part].w, sums[part].w, x.y, lower);
            }
        }
#pragma unroll
        for (int at = 0; SINGLE && at < kOwn; ++at) {
            const float x = at ? input_sums_[0][0].y : input_sums_[0][0].x;
            add(totals[0].x, at ? own.y : own.x, x, scales.upper[at]);
            add(totals[0].z, at ? own.w : own.z, x, scales.lower[at]);
        }
        end_basic_block(int(part_.rows) == tile - 32);
    }

private:
    __device__ static Factors factors_of(const BlockOfGroups& row, int at) {
        const float scale = row.scale(at), shift = -(kLevelOfZero + row.zero(at)) * scale;
        return {scale, OFFSETS ? shift + row.offset(at) : shift};
    }

    __device__ static Factors from_lane(Factors own, int lane) {
        const float scale = __shfl_sync(~0u, own.scale, lane, 4);
        return {scale, kHasOwnShifts ? __shfl_sync(~0u, own.shift, lane, 4)
                                     : -(kLevelOfZero + ZERO_POINT) * scale};
    }

    __device__ static void add(float& total, float sum, float input_sum, Factors factors) {
        add_product(total, sum, factors.scale);
        if (kHasShifts) add_product(total, input_sum, factors.shift);
    }

    __device__ static uint4 of_bytes(uint4 words, int step) {
        const u32 upper = step ? words.z : words.x, lower = step ? words.w : words.y;
        return {pair_of_bytes(upper, 0), pair_of_bytes(lower, 0), pair_of_bytes(upper, 1),
                pair_of_bytes(lower, 1)};
    }

    __device__ uint4 of_nibbles(uint4 words, int step) const {
        if (IS_FLOAT) return decode(words, step, pairs_);
        const auto pair = [](u32 word, int nibble) {
            constexpr int kPlace = ELEMENT[0] == 'b' ? 3 : 6;
            constexpr u32 kSixteens = ELEMENT[0] == 'b' ? 0x41804180 : 0x4C004C00;
            return with_bits(kSixteens, word, 4 * nibble, kPlace, 0xF000F);
        };
        const u32 upper = step < 2 ? words.x : words.z, lower = step < 2 ? words.y : words.w;
        const int nibble = step % 2 * 2;
        return {pair(upper, nibble), pair(lower, nibble), pair(upper, nibble + 1),
                pair(lower, nibble + 1)};
    }

    const Part& part_;
    GroupScales stored_;
    u32 pairs_;
    float2 input_sums_[kSpans][BATCH_TILES];
};
