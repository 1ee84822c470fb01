// The reader of codes with a scale for each GROUP of columns, as in `formats/groups.py`.
//
// A group's sum is scale * (levels . x) + shift * (the sum of x), where the shift comes from its
// zero point and its offset. A whole number needs no table: 4 bits in the fraction of a float 16
// give the level 16 + code, and 8 bits likewise give code - 128. The scales are too varied for the
// ring. So a lane loads those of one block of 64 for the next tile, and a quad exchanges them.
//
// The host defines SCALES and OFFSETS as a `Kind`, and IS_FLOAT, ZERO_POINT, HAS_ZERO_POINTS and
// HAS_OUTER.

enum Kind { kAbsent, kFloat32, kFloat16, kBfloat16, kWhole, kPowerOfTwo };

struct GroupScales {
    const u8 *scales, *zero_points, *offsets;
    const u16 *outer_scales, *outer_offsets;
};

using Part = PartWith<GroupScales>;

constexpr int kOwn = GROUP == 32 ? 2 : 1;                       // groups in a block
constexpr int kSpan = SINGLE || GROUP % 128 ? 64 / kOwn : 128;  // columns that are scaled at once
constexpr int kSpans = SINGLE ? 1 : kSlice / kSpan;

constexpr int kLevelOfZero = BITS == 4 ? 16 : -128;
constexpr bool kHasOwnShifts = HAS_ZERO_POINTS || OFFSETS;
constexpr bool kHasShifts = !IS_FLOAT && (kHasOwnShifts || kLevelOfZero + ZERO_POINT != 0);

__device__ constexpr u32 bytes_of(int kind) { return kind == kFloat32 ? 4 : kind < kWhole ? 2 : 1; }

// They stay as they are stored, so that nothing waits for the load.
template <u32 kBytes> __device__ uint2 load_own(const u8* all, size_t group) {
    const u8* from = all + group * kBytes;
    if (kOwn * kBytes == 8) return __ldca(reinterpret_cast<const uint2*>(from));
    u32 word;
    if (kOwn * kBytes == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(from));
    if (kOwn * kBytes == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(from));
    if (kOwn * kBytes == 1) asm volatile("ld.global.u8 %0, [%1];" : "=r"(word) : "l"(from));
    return {word, 0};
}

__device__ float value_of(int kind, uint2 stored, int at) {
    if (kind == kFloat32) return __uint_as_float(at ? stored.y : stored.x);
    if (kind == kFloat16) return from_half(stored.x >> 16 * at);
    if (kind == kBfloat16) return __uint_as_float(stored.x >> 16 * at << 16);
    if (kind == kWhole) return static_cast<signed char>(stored.x >> 8 * at);
    const u32 exponent = stored.x >> 8 * at & 255;  // 0 is a subnormal, and 255 is NaN
    return __uint_as_float(exponent << 23 | (exponent % 255 == 0) << 22);
}

class Reader : public PlainCodes {
public:
    struct Factors {
        float scale, shift;
    };

    struct Scales {
        Factors upper[kOwn], lower[kOwn];
    };

    __device__ static void prefetch_scales(const Part&, size_t, u32) {}

    __device__ static void fill(Tables& tables, const u32 (&planes)[2][4]) {
        if (IS_FLOAT && BITS == 4) fill_pairs(tables, planes, true);
    }

    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables& tables)
        : part_(parts[team]), row_(first_row + threadIdx.x % 32 / 4),
          column_(slice * kSlice + threadIdx.x % 4 * 64),
          pairs_(shared_address(tables.pairs) + threadIdx.x % 32 * 4) {
        if (slice < kSlices) load_tile(0, column_);
    }

    __device__ void finish(Tables&) const {}

    __device__ void request(Copier&, u32, u32, bool) const {}

    __device__ void begin_slice(Inputs& held) {
#pragma unroll
        for (int at = 0; at < kPieces * BATCH_TILES; ++at) {
            uint4& x = held[at % kPieces][at / kPieces];
            // A word's nibbles are paired with those in its other half.
            if (!IS_FLOAT && BITS == 4) {
                x = {permute(x.x, x.z, 0x5410), permute(x.x, x.z, 0x7632),
                     permute(x.y, x.w, 0x5410), permute(x.y, x.w, 0x7632)};
            }
            // The two columns of a block each take one of its groups.
            if (SINGLE && kOwn == 2 && threadIdx.x / 4 % 2 != at) x = {};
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

    __device__ void next_slice() { column_ += kTeam * kSlice; }

    __device__ Scales scales_in(u32, int tile, bool has_next_slice) {
        Scales scales;
#pragma unroll
        for (int at = 0; at < kOwn; ++at)
            scales.upper[at] = factors_of(stored_[0], at),
            scales.lower[at] = factors_of(stored_[1], at);
        if (tile + 1 < ROW_TILES) {
            load_tile(tile + 1, column_);
        } else {
            load_tile(0, column_ + has_next_slice * kTeam * kSlice);
        }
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
    struct Stored {
        uint2 scales, zero_points, offsets;
        u16 outer_scale, outer_offset;
    };

    __device__ void load_tile(int tile, u32 column) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 further = 16 * tile + 8 * half;
            const u32 group = (row_ + further) * (COLUMNS / GROUP) + column / GROUP;
            const u32 outer = (row_ + further) * kSlices + column / kSlice;
            Stored& to = stored_[half];
            to.scales = load_own<bytes_of(SCALES)>(part_.scales, group);
            if (HAS_ZERO_POINTS) to.zero_points = load_own<1>(part_.zero_points, group);
            if (OFFSETS) to.offsets = load_own<bytes_of(OFFSETS)>(part_.offsets, group);
            if (HAS_OUTER) to.outer_scale = __ldca(part_.outer_scales + outer);
            if (HAS_OUTER && OFFSETS) to.outer_offset = __ldca(part_.outer_offsets + outer);
        }
    }

    __device__ static Factors factors_of(const Stored& stored, int at) {
        const auto outer = [](u16 half) { return HAS_OUTER ? from_half(half) : 1; };
        const float scale = value_of(SCALES, stored.scales, at) * outer(stored.outer_scale);
        const float zero = HAS_ZERO_POINTS ? stored.zero_points.x >> 8 * at & 255 : ZERO_POINT;
        const float shift = -(kLevelOfZero + zero) * scale;
        if (!OFFSETS) return {scale, shift};
        return {scale, shift + value_of(OFFSETS, stored.offsets, at) * outer(stored.outer_offset)};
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
        const auto pair = [](u32 word, int half) {
            // float16 1024 + code. A constant that the assembler saw would be moved at each use.
            u32 both = permute(word, 0x64 + threadIdx.y, half ? 0x4342 : 0x4140);
#if IS_FLOAT && BITS == 8
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"(u16(word >> 16 * half)));
#else
            asm("sub.f16x2 %0, %0, %1;" : "+r"(both) : "r"(0x64806480));
#endif
#if !IS_TURING
            if (ELEMENT[0] == 'b') {
                asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
                    : "=r"(both)
                    : "f"(from_half(both >> 16)), "f"(from_half(both)));
            }
#endif
            return both;
        };
        const u32 upper = step ? words.z : words.x, lower = step ? words.w : words.y;
        return {pair(upper, 0), pair(lower, 0), pair(upper, 1), pair(lower, 1)};
    }

    __device__ uint4 of_nibbles(uint4 words, int step) const {
        if (IS_FLOAT) return decode(words, step, pairs_);
        const auto pair = [](u32 word, int nibble) {
            constexpr int kPlace = ELEMENT[0] == 'b' ? 3 : 6;
            constexpr u32 kSixteens = ELEMENT[0] == 'b' ? 0x41804180 : 0x4C004C00;
            const int gap = 4 * nibble - kPlace;
            u32 both;  // (a & b) | c
            asm("lop3.b32 %0, %1, %2, %3, 0xEA;"
                : "=r"(both)
                : "r"(gap < 0 ? word << -gap : word >> gap), "r"(0xF000F << kPlace),
                  "r"(kSixteens));
            return both;
        };
        const u32 upper = step < 2 ? words.x : words.z, lower = step < 2 ? words.y : words.w;
        const int nibble = step % 2 * 2;
        return {pair(upper, nibble), pair(lower, nibble), pair(upper, nibble + 1),
                pair(lower, nibble + 1)};
    }

    const Part& part_;
    u32 row_, column_, pairs_;
    Stored stored_[2] = {};
    float2 input_sums_[kSpans][BATCH_TILES];
};
