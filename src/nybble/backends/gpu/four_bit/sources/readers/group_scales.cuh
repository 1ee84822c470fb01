// The scales of a GROUP of columns, as in `formats/groups.py`. They are too varied for the ring. So
// a lane loads those of one block of 64 for the next tile, and a quad exchanges them.
//
// The host defines SCALES and OFFSETS as a `Kind`, and ZERO_POINT, HAS_ZERO_POINTS and HAS_OUTER.

enum Kind { kAbsent, kFloat32, kFloat16, kBfloat16, kWhole, kPowerOfTwo };

struct GroupTensors {
    const u8 *scales, *zero_points, *offsets;
    const u16 *outer_scales, *outer_offsets;
    const u8* high_bits;
};

using Part = PartWith<GroupTensors>;

constexpr int kOwn = GROUP < 64 ? 64 / GROUP : 1;  // groups in a block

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
    const u32 bits = 8 * bytes_of(kind) * at, own = (bits < 32 ? stored.x : stored.y) >> bits % 32;
    if (kind == kFloat32) return __uint_as_float(own);
    if (kind == kFloat16) return from_half(own);
    if (kind == kBfloat16) return __uint_as_float(own << 16);
    if (kind == kWhole) return static_cast<signed char>(own);
    const u32 exponent = own & 255;  // 0 is a subnormal, and 255 is NaN
    return __uint_as_float(exponent << 23 | (exponent % 255 == 0) << 22);
}

__device__ void prefetch_groups(const Part& part, size_t first_weight, u32 columns) {
    const auto of_row = [=](const void* all, u32 bytes) {
        prefetch_factors(all, first_weight / COLUMNS, bytes, columns);
    };
    of_row(part.scales, COLUMNS / GROUP * bytes_of(SCALES));
    if (HAS_ZERO_POINTS) of_row(part.zero_points, COLUMNS / GROUP);
    if (OFFSETS) of_row(part.offsets, COLUMNS / GROUP * bytes_of(OFFSETS));
    if (HAS_OUTER) of_row(part.outer_scales, 2 * kSlices);
    if (HAS_OUTER && OFFSETS) of_row(part.outer_offsets, 2 * kSlices);
}

// Of one row.
struct BlockOfGroups {
    uint2 scales, zero_points, offsets;
    u16 outer_scale, outer_offset;

    __device__ float scale(int at) const {
        return value_of(SCALES, scales, at) * outer(outer_scale);
    }

    __device__ float offset(int at) const {
        return value_of(OFFSETS, offsets, at) * outer(outer_offset);
    }

    __device__ float zero(int at) const {
        return HAS_ZERO_POINTS ? zero_points.x >> 8 * at & 255 : ZERO_POINT;
    }

    __device__ static float outer(u16 half) { return HAS_OUTER ? from_half(half) : 1; }
};

class GroupScales {
public:
    BlockOfGroups rows[2] = {};  // the lane's upper and lower one

    __device__ GroupScales(const Part& part, u32 first_row, u32 slice)
        : part_(part), row_(first_row + threadIdx.x % 32 / 4),
          column_(slice * kSlice + threadIdx.x % 4 * 64) {
        if (slice < kSlices) load(0, column_);
    }

    __device__ void next_slice() { column_ += kTeam * kSlice; }

    __device__ void load_after(int tile, bool has_next_slice) {
        if (tile + 1 < ROW_TILES) {
            load(tile + 1, column_);
        } else {
            load(0, column_ + has_next_slice * kTeam * kSlice);
        }
    }

private:
    __device__ void load(int tile, u32 column) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 further = 16 * tile + 8 * half;
            const u32 group = (row_ + further) * (COLUMNS / GROUP) + column / GROUP;
            const u32 outer = (row_ + further) * kSlices + column / kSlice;
            BlockOfGroups& to = rows[half];
            to.scales = load_own<bytes_of(SCALES)>(part_.scales, group);
            if (HAS_ZERO_POINTS) to.zero_points = load_own<1>(part_.zero_points, group);
            if (OFFSETS) to.offsets = load_own<bytes_of(OFFSETS)>(part_.offsets, group);
            if (HAS_OUTER) to.outer_scale = __ldca(part_.outer_scales + outer);
            if (HAS_OUTER && OFFSETS) to.outer_offset = __ldca(part_.outer_offsets + outer);
        }
    }

    const Part& part_;
    u32 row_, column_;
};
