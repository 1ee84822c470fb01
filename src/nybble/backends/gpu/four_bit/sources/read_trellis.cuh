// The reader of trellis codes, as in `formats/trellis.py`.
//
// It rotates the inputs instead of the weights, once for all tiles of a slice. A lane then has 16
// neighbouring columns of each block, and takes their bits from each plane. Transposing those gives
// ranks: in nibbles, which the table decodes in pairs, or beyond 4 bits in bytes, whose levels are
// computed. The ranks of 4 bits fit a nibble without their sign. The scales come through the ring,
// as nested ones do.
//
// The host defines SIGNS.

struct TrellisScales {
    const u8* scales;
    const float* divisors;
};

using Part = PartWith<TrellisScales>;

constexpr int kField = BITS <= 4 ? 4 : 8;  // the bits that a rank is put into
constexpr bool kHasSignApart = BITS == 4;
// A byte holds 2 * rank + 1, unless that is too much for the fraction of a bfloat16.
constexpr int kLowest = BITS == 5;
constexpr int kWords = kField + kHasSignApart;

class Reader {
public:
    using Scales = FourScales;
    // For each of a lane's rows and each two blocks, a word for each bit of the ranks.
    using Codes = u32[2][2][kWords];

    __device__ static void prefetch_scales(const Part&, size_t, u32) {}

    __device__ static void fill(Tables& tables, const u32 (&planes)[2][4]) {
        if (kField == 4) fill_pairs(tables, planes, true);
    }

    // Half the lanes fetch a row's four scales, and the others its divisor.
    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables& tables)
        : part_(parts[team]), row_(first_row + threadIdx.x % 16), slice_(slice),
          pairs_(shared_address(tables.pairs) + threadIdx.x % 32 * 4) {}

    __device__ void finish(Tables&) const {}

    __device__ void request(Copier& copier, u32 slot, u32 further, bool wanted) const {
        const u32 lane = threadIdx.x % 32, row = row_ + further / COLUMNS;
        const u32 word = row_ * kSlices + slice_ + further / kSlice;
        const float* scales = reinterpret_cast<const float*>(part_.scales);
        copier.copy_4(4, slot + kScalesAt + lane % 16 * 8 + lane / 16 * 4,
                      lane < 16 ? scales + word : part_.divisors + row, wanted);
    }

    __device__ void begin_slice(Inputs& held) const {
        u32 lane;  // read anew, or the constants that follow from it would each keep a register
        asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
#pragma unroll
        for (int at = 0; at < kPieces / 2 * BATCH_TILES; ++at) {
            const int first = at / BATCH_TILES * 2, part = at % BATCH_TILES;
            rotate(held[first][part], held[first + 1][part], lane / 4, lane % 4);
            if (BATCH_TILES > 1) end_basic_block(int(part_.rows) == at - 64);
        }
    }

    __device__ void next_slice() {
        slice_ += kTeam;
        asm("" : "+r"(slice_));  // without this, each offset from it gets a register
    }

    __device__ static void read_codes(u32 slot, int half, Codes& codes) {
        const u32 quad = threadIdx.x % 32 / 4, own = threadIdx.x % 4;
#pragma unroll
        for (int at = 0; at < 16; ++at) {
            const int row = at / 8, piece = at % 8, plane = 4 * half + piece / 2;
            const u32 from =
                ((slot + quad * (128 + 16) + own / 2 * 4) ^ piece * 16) + row * 8 * 128;
            u32* words = codes[row][piece % 2] + kLowest;
            if (plane == 0) {
                read_path(load_shared<uint4>(from & ~4), words);
            } else if (plane < BITS) {
                words[plane + 1] = permute(load_shared<u32>(from), load_shared<u32>(from + 8),
                                           own % 2 ? 0x7632 : 0x5410);
            }
        }
    }

    __device__ Scales scales_in(u32 slot, int, bool) const {
        Scales scales;
        read_row(slot, threadIdx.x % 32 / 4, scales.upper);
        read_row(slot, threadIdx.x % 32 / 4 + 8, scales.lower);
        return scales;
    }

    __device__ void add_tile(Codes& codes, const Scales& scales, const Inputs& held,
                             float4 (&totals)[BATCH_TILES], int tile) const {
#pragma unroll
        for (int block = 0; block < 4; ++block) {
            u32(&upper)[kWords] = codes[0][block / 2], (&lower)[kWords] = codes[1][block / 2];
            if (block % 2 == 0) transpose(upper), transpose(lower);
            float4 sums[BATCH_TILES] = {};
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                const uint4 weights = {pair_of(upper, block % 2, 2 * step),
                                       pair_of(lower, block % 2, 2 * step),
                                       pair_of(upper, block % 2, 2 * step + 1),
                                       pair_of(lower, block % 2, 2 * step + 1)};
#pragma unroll
                for (int part = 0; part < BATCH_TILES; ++part)
                    multiply(weights, held[(2 * block + step / 2) % kPieces][part], step,
                             sums[part]);
            }
#pragma unroll
            for (int part = 0; part < BATCH_TILES; ++part)
                scales.add(totals[part], sums[part], block);
        }
        end_basic_block(int(part_.rows) == tile - 32);
    }

private:
    // The first of a lane's 16 columns that is in its pair number `pair`, and the gap to the other.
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

    // Sets the two lowest bits of the ranks, from the whole paths of two blocks.
    __device__ static void read_path(uint4 paths, u32* words) {
        // A lane's 16 steps, above the 16 before them.
        const u32 own = threadIdx.x % 4, selector = own ? 0x0FEE + 0x2222 * own : 0x1000;
        const u32 kept = own ? ~0u : 0xFFFF0000;
        const u32 first = permute(paths.x, paths.y, selector) & kept,
                  second = permute(paths.z, paths.w, selector) & kept;
        words[0] = permute(first << 1, second << 1, 0x7632);
        words[1] = permute(first ^ first << 2, second ^ second << 2, 0x7632);
    }

    // Afterwards, field n of word j is that of the column kField * n + j.
    __device__ static void transpose(u32 (&words)[kWords]) {
#pragma unroll
        for (int bit = 0; bit < kField; ++bit) {
            if (kHasSignApart) words[bit] ^= ~words[kWords - 1];  // which counts from the middle
            if (bit < kLowest) words[bit] = ~0u;
            if (bit > kLowest + BITS) words[bit] = 0;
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

    __device__ u32 pair_of(const u32 (&words)[kWords], int block, int pair) const {
        if (kField == 4) {
            const u32 levels = look_up<u32>(words[pair / 2], 2 * block + pair % 2, 128, pairs_);
            if (!kHasSignApart) return levels;
            // The table has the levels below zero. A rank's top bit turns the sign.
            const u32 tops =
                permute(words[kWords - 1], words[kWords - 1] >> kGap, block ? 0x7632 : 0x5410);
            return levels ^ (tops << 15 - first_of(pair) & 0x80008000);
        }
        // In the floats from `kWhole` on, the last bit counts one.
        constexpr int kWhole = ELEMENT[0] == 'b' ? 128 : 1024, kLevels = 2 << BITS;
        // A constant that the assembler saw would be moved at each use.
        const u32 high_byte = (ELEMENT[0] == 'b' ? 0x43 : 0x64) + threadIdx.y;
        u32 odd = permute(words[pair % kField], high_byte, block ? 0x4342 : 0x4140), size;
        odd = multiply_add(odd, twice(1), twice(-kWhole - kLevels / (2 - kLowest)));
        if (!kLowest) odd = multiply_add(odd, twice(2), twice(1));
        asm("abs." ELEMENT "x2 %0, %1;" : "=r"(size) : "r"(odd));
        return multiply_add(odd, multiply_add(size, twice(1), twice(kLevels)), 0);
    }

    __device__ static void read_row(u32 slot, u32 row, float (&scales)[4]) {
        const uint2 stored = load_shared<uint2>(slot + kScalesAt + row * 8);
        // The bits of an E4M3 float are those of a float16 that is 256 times less.
        const float factor = __fdividef(8 * 256, __uint_as_float(stored.y));
#pragma unroll
        for (int block = 0; block < (SINGLE ? 1 : 4); ++block) {
            const signed char byte = stored.x >> 8 * (SINGLE ? threadIdx.x % 4 : block);
            scales[block] = from_half(byte * 128 & 0xBF80) * factor;
        }
    }

    const Part& part_;
    u32 row_, slice_, pairs_;
};
