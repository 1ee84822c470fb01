// The reader of NVFP4: E2M1 codes, an E4M3 scale for each 16 columns, and a divisor for each row.
//
// A step of the tensor cores mixes two groups, so their scales cannot wait for the sums. A lane's
// word of codes lies in one group, and a level times a scale is exact in 16 bits.

struct Nvfp4Scales {
    const uint4* slices;  // the 16 scales of each slice
    const float* divisors;
};

using Part = PartWith<Nvfp4Scales>;

class Reader : public PlainReader {
public:
    // For the upper and the lower row. A lane keeps the scale of each of its eight words.
    struct Scales {
        u32 bytes[2][2];
    };

    __device__ static void prefetch_scales(const Part& part, size_t first_weight, u32 count) {
        prefetch_factors(part.slices, first_weight / COLUMNS, COLUMNS / 16, count);
    }

    __device__ static void fill(Tables& tables, const u32 (&planes)[2][4]) {
        fill_pairs(tables, planes, true);
        if (const u32 byte = threadIdx.x; byte < 256) {
            const u32 size = byte % 128 == 127 ? 0x7E00 : byte % 128 << 7;
            const u32 scale = rounded(from_half(byte / 128 << 15 | size) * 256);
            reinterpret_cast<u32*>(tables.nested_code)[byte] = scale << 16 | scale;
        }
    }

    __device__ Reader(const Part* parts, u32 team, u32 first_row, u32 slice, Tables& tables)
        : part_(parts[team]), row_(first_row + threadIdx.x % 32 / 4), slice_(slice),
          pairs_(shared_address(tables.pairs) + threadIdx.x % 32 * 4),
          scales_(shared_address(tables.nested_code)) {
        if (slice < kSlices) load_tile(0, slice);
    }

    __device__ void next_slice() { slice_ += kTeam; }

    __device__ Scales scales_in(u32, int tile, bool has_next_slice) {
        const u32 own = threadIdx.x % 4 < 2 ? 0x6420 : 0x7531;
        Scales scales;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            scales.bytes[half][0] = permute(stored_[half].x, stored_[half].y, own);
            scales.bytes[half][1] = permute(stored_[half].z, stored_[half].w, own);
        }
        if (tile + 1 < ROW_TILES) {
            load_tile(tile + 1, slice_);
        } else {
            load_tile(0, slice_ + has_next_slice * kTeam);
        }
        return scales;
    }

    __device__ void decode_block(const Codes& words, const Scales& scales, int block,
                                 uint4 (&weights)[4]) const {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            const int piece = 2 * block + step / 2;
            const auto scale = [&](int half) {
                return look_up<u32>(scales.bytes[half][piece / 4], piece % 4, 4, scales_);
            };
            weights[step] = scaled(decode(words[block], step, pairs_), scale(0), scale(1));
        }
    }

    __device__ void add_tile(Codes& words, const Scales& scales, const Inputs& held,
                             float4 (&totals)[BATCH_TILES], int tile) const {
        add_decoded(*this, words, scales, held, totals);
        end_basic_block(int(part_.rows) == tile - 32);
    }

private:
    __device__ void load_tile(int tile, u32 slice) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 row = row_ + 16 * tile + 8 * half;
            stored_[half] = __ldca(part_.slices + (row * kSlices + slice));
        }
    }

    const Part& part_;
    u32 row_, slice_, pairs_, scales_;
    uint4 stored_[2] = {};
};
