// The reader of trellis codes, as in `formats/trellis.py`.
//
// It rotates the inputs instead of the weights, once for all tiles of a slice. Each lane of a quad
// has one of the slice's four blocks, and so whole words of each plane. Transposing those gives
// ranks: in nibbles, which the table decodes in pairs, or beyond 4 bits in bytes, whose levels are
// computed. From 4 bits on, a rank's sign is kept apart.
//
// A step of the tensor cores thus mixes four blocks, and the weights must be scaled. But a SINGLE
// input is spread out so that each lane's two columns of sums get only its own block.
//
// The host defines SIGNS.

struct TrellisScales {
    const u8* scales;
    const float* divisors;
};

using Part = PartWith<TrellisScales>;

constexpr int kField = BITS <= 4 ? 4 : 8;  // the bits that a rank is put into
constexpr bool kHasSignApart = BITS >= 4;
// The place of a rank's lowest bit. A byte holds |odd|, at the top of a bfloat16's fraction.
constexpr int kLowest = kField == 8 ? 7 - BITS : 0;
constexpr int kWords = kField + kHasSignApart;

class Reader : public PlainReader {
public:
    using Scales = float2;  // of the upper and the lower row
    // For each of a lane's rows and each half of its block, a word for each bit of the ranks.
    using Codes = u32[2][2][kWords];

    __device__ static void fill(Tables& tables, const u32 (&planes)[2][4]) {
        if (kField == 4) fill_pairs(tables, planes, true);
    }

    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables& tables)
        : part_(parts[team]), slice_((first_row + threadIdx.x % 16) * kSlices + slice),
          pairs_(shared_address(tables.pairs) + threadIdx.x % 32 * 4) {}

    __device__ void request(Copier& copier, u32 slot, u32 further, bool wanted) const {
        const u32 lane = threadIdx.x % 32;
        const u32* fours = reinterpret_cast<const u32*>(part_.scales) + slice_;
        copier.copy_4(4, slot + kScalesAt + lane * 4, fours + further / kSlice,
                      wanted && lane < 16);
    }

    __device__ static void arrange(Inputs& held) {
        u32 lane;  // read anew, or the constants that follow from it would each keep a register
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#pragma unroll
        for (int at = 0; at < kPieces / 2 * BATCH_TILES; ++at) {
            const int first = at / BATCH_TILES * 2, part = at % BATCH_TILES;
            rotate(held[first][part], held[first + 1][part], lane / 4, lane % 4);
            if (BATCH_TILES > 1) end_basic_block(lane == at + 64);
        }
        // Transposing each quad's blocks and quarters leaves each lane a whole block.
#pragma unroll
        for (int at = 0; !SINGLE && at < 2 * kPieces * BATCH_TILES; ++at) {
            const int gap = 1 + at / (kPieces * BATCH_TILES), piece = at % kPieces;
            const int part = at / kPieces % BATCH_TILES, other = (piece + 2 * gap) % kPieces;
            if (!(piece / 2 & gap)) exchange(held[piece][part], held[other][part], lane, gap);
        }
    }

    // The quads 2 b and 2 b + 1 have block b. Their lanes b each keep a half, and the others zeros.
    __device__ void begin_slice(Inputs& held) {
        const u32 quad = threadIdx.x % 32 / 4;
#pragma unroll
        for (int piece = 0; SINGLE && piece < 4; ++piece) {
            const auto taken = [&](u32 word) {
                word = __shfl_sync(~0u, word, quad % 2 * 2 + piece / 2, 4);
                return threadIdx.x % 4 == quad / 2 ? word : 0;
            };
            const uint4 x = held[piece % 2][0];
            single_[piece] = {taken(x.x), taken(x.y), taken(x.z), taken(x.w)};
        }
    }

    __device__ void next_slice() {
        slice_ += kTeam;
        asm("" : "+r"(slice_));  // without this, each offset from it gets a register
    }

    __device__ static void read_codes(u32 slot, int half, Codes& codes) {
        const u32 quad = threadIdx.x % 32 / 4, own = threadIdx.x % 4;
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            const int row = at / 4, plane = 4 * half + at % 4;
            if (plane >= BITS) continue;
            const u32 first = slot + quad * 128 + quad % 4 * 32 + own * 8;
            const uint2 bits = load_shared<uint2>((first ^ at % 4 * 32) + row * 8 * 128);
            u32 *low = codes[row][0] + kLowest, *high = codes[row][1] + kLowest;
            if (plane == 0) {
                low[0] = bits.x << 1, high[0] = __funnelshift_l(bits.x, bits.y, 1);
                low[1] = bits.x ^ bits.x << 2;
                high[1] = bits.y ^ __funnelshift_l(bits.x, bits.y, 2);
            } else {
                const int place = kField == 8 && plane == BITS - 1 ? kField - kLowest : plane + 1;
                low[place] = bits.x, high[place] = bits.y;
            }
        }
    }

    __device__ Scales scales_in(u32 slot, int, bool) const {
        const u32 own = slot + kScalesAt + threadIdx.x % 32;
        return {scale_in(own), scale_in(own + 32)};
    }

    __device__ void decode_block(Codes& codes, Scales scales, int quarter,
                                 uint4 (&weights)[4]) const {
        const u32 upper = twice(scales.x), lower = twice(scales.y);
        levels_of(codes, quarter, weights);
#pragma unroll
        for (uint4& four : weights) four = scaled(four, upper, lower);
    }

    __device__ void add_tile(Codes& codes, Scales scales, const Inputs& held,
                             float4 (&totals)[BATCH_TILES], int tile) const {
        if (SINGLE) {
            add_single(codes, scales, totals[0]);
        } else {
            add_decoded(*this, codes, scales, held, totals);
        }
        end_basic_block(int(part_.rows) == tile - 32);
    }

private:
    __device__ void add_single(Codes& codes, Scales scales, float4& total) const {
        float4 sums[2] = {};
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
            uint4 levels[4];
            levels_of(codes, quarter, levels);
#pragma unroll
            for (int step = 0; step < 4; ++step)
                multiply(levels[step], single_[quarter % 2 * 2 + step / 2], step,
                         sums[quarter / 2]);
        }
        add_product(total.x, sums[0].x + sums[1].y, scales.x);
        add_product(total.z, sums[0].z + sums[1].w, scales.y);
    }

    // The quarters of a block must be taken in order.
    __device__ void levels_of(Codes& codes, int quarter, uint4 (&levels)[4]) const {
        u32(&upper)[kWords] = codes[0][quarter / 2], (&lower)[kWords] = codes[1][quarter / 2];
        const int half = quarter % 2;
        if (half == 0) transpose(upper), transpose(lower);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            levels[step] = {pair_of(upper, half, 2 * step), pair_of(lower, half, 2 * step),
                            pair_of(upper, half, 2 * step + 1), pair_of(lower, half, 2 * step + 1)};
        }
    }

    // Swaps a lane's `high` for the `low` of the lane that is `gap` above it.
    __device__ static void exchange(uint4& low, uint4& high, u32 lane, int gap) {
        const auto swap = [&](u32& first, u32& second) {
            const u32 taken = __shfl_xor_sync(~0u, lane & gap ? first : second, gap);
            first = lane & gap ? taken : first, second = lane & gap ? second : taken;
        };
        swap(low.x, high.x), swap(low.y, high.y), swap(low.z, high.z), swap(low.w, high.w);
    }

    // The first of a quarter's 16 columns that is in its pair number `pair`, and the gap to the
    // other.
    __device__ static constexpr int first_of(int pair) {
        return kField == 4 ? pair / 2 + pair % 2 * 8 : pair;
    }
    static constexpr int kGap = kField == 4 ? 4 : 8;

    // Takes a lane's columns 8 q + e and 32 + 8 q + e of a block, and leaves an eighth of the
    // rotated columns 16 q + e. The tensor cores transform along bits 0, 3, 4 and 5 of the column.
    __device__ static void rotate(uint4& first, uint4& second, u32 quad, u32 own) {
        u32 words[2][4] = {{first.x, first.y, first.z, first.w},
                           {second.x, second.y, second.z, second.w}};
        u32 matrix[4];
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            const u32 signs = u32(static_cast<unsigned long long>(SIGNS) >> at / 4 * 32) >> 8 * own;
            words[at / 4][at % 4] ^= ((signs & 255) * 0x8001) << 15 - at % 4 * 2 & 0x80008000;
            const u32 from = 8 * own + at % 2 * 32, to = quad % 2 + at / 2 % 2 * 8 + quad / 2 * 16;
            matrix[at % 4] = twice(0.125f) ^ __popc(from & to) % 2 * 0x80008000 ^ quad % 2 << 31;
        }
        float values[16];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            const int word = at % 2 * 2, high = at / 2;
            float4 sums = {};
            multiply({words[0][word], words[0][word + 1], words[1][word], words[1][word + 1]},
                     {matrix[0], matrix[1], matrix[2], matrix[3]}, high, sums);
            float* to = values + 8 * high + 2 * word;
            to[0] = sums.x + sums.z, to[1] = sums.y + sums.w;
            to[2] = sums.x - sums.z, to[3] = sums.y - sums.w;
        }
        const auto value = [&](int column) {
            const float low = values[column & ~4], high = values[column | 4];
            return column & 4 ? low - high : low + high;
        };
        const auto pair = [&](int at) {
            return rounded_pair(value(first_of(at)), value(first_of(at) + kGap));
        };
        first = {pair(0), pair(1), pair(2), pair(3)};
        second = {pair(4), pair(5), pair(6), pair(7)};
    }

    // Afterwards, field n of word j is that of the column kField * n + j.
    __device__ static void transpose(u32 (&words)[kWords]) {
#pragma unroll
        for (int bit = 0; bit < kField; ++bit) {
            if (kHasSignApart) words[bit] ^= ~words[kWords - 1];  // which counts from the middle
            if (bit < kLowest) words[bit] = bit == kLowest - 1 ? ~0u : 0;
            if (bit >= kLowest + BITS + !kHasSignApart) words[bit] = 0;
        }
#pragma unroll
        for (int gap = 1; gap < kField; gap *= 2) {
            const u32 mask = ~0u / ((1 << gap) + 1);
#pragma unroll
            for (int at = 0; at < kField; ++at) {
                if (at & gap) continue;
                const u32 low = words[at], high = words[at + gap];
                words[at] = blend(low, high << gap, mask);
                words[at + gap] = blend(low >> gap, high, mask);
            }
        }
    }

    // The compiler would use two instructions, since it sees two constants.
    __device__ static u32 blend(u32 inside, u32 outside, u32 mask) {
        asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(inside) : "r"(outside), "r"(mask));
        return inside;
    }

    __device__ u32 pair_of(const u32 (&words)[kWords], int half, int pair) const {
        if (kField == 4) {
            const u32 levels = look_up<u32>(words[pair / 2], 2 * half + pair % 2, 128, pairs_);
            if (!kHasSignApart) return levels;
            // The table has the levels below zero. A rank's top bit turns the sign.
            const u32 tops =
                permute(words[kWords - 1], words[kWords - 1] >> kGap, half ? 0x7632 : 0x5410);
            return levels ^ (tops << 15 - first_of(pair) & 0x80008000);
        }
        // The same byte is the fraction of both factors of a level: of `odd`, which is subnormal,
        // and of 128 + |odd|, which is so large that their product is the level over 2^19.
        const u32 signs = ~words[kWords - 1] << 7 - pair & 0x80808080;
        const u32 odd = permute(words[pair % kField], signs, half ? 0x7362 : 0x5140);
        // A constant that the assembler saw would be moved at each use.
        const u32 high_byte = (ELEMENT[0] == 'b' ? 0x7C : 0x78) + threadIdx.y;
        u32 size = permute(words[pair % kField], high_byte, half ? 0x4342 : 0x4140);
        if (ELEMENT[0] != 'b') size = multiply_add(size, twice(1), twice(32 * (128 - 1024)));
        return multiply_add(odd, size, 0);
    }

    // The bits of an E4M3 float are those of a float16 that is 256 times less.
    __device__ static float scale_in(u32 address) {
        const u32 bits = load_shared<signed char>(address) * 128 & 0xBF80;
        const float scale = from_half(bits | (bits + 0x80 & 0x4000));  // only a NaN carries
        return kField == 8 ? scale * (1 << 15) : scale;
    }

    const Part& part_;
    u32 slice_;  // counted over all rows
    u32 pairs_;
    uint4 single_[4];
};
