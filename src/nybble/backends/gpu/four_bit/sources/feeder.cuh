// Fills a warp's slots. 16-byte pieces are permuted within a row so that reads meet no conflict.
class Feeder : public Copier {
public:
    // `x` is the first of so many `inputs`, which are read if the slices have items for them.
    __device__ Feeder(const Part& part, Reader& reader, u32 first_row, u32 slice,
                      const u16* x = nullptr, u32 inputs = 0, u32 lane = threadIdx.x % 32)
        : reader_(reader), x_(x + lane / 16 * COLUMNS + slice * kSlice + lane % 16 * 8),
          packed_(part.packed + size_t(first_row + lane / 8) * kRowBytes + slice * kSliceBytes +
                  (IN_PLANES ? lane % 8 / 2 * kPlaneBytes + lane % 2 * 16 : lane % 8 * 16)),
          inputs_left_(inputs - lane / 16), lane_(lane), slice_(slice) {}

    __device__ u32 first_column() const { return slice_ * kSlice; }

    __device__ bool has_slice(int turns = 0) const {
        return turns * kTeam < kSlices && slice_ < kSlices - turns * kTeam;
    }

    __device__ void next_slice() {
        slice_ += kTeam, x_ += kTeam * kSlice, packed_ += kTeam * kSliceBytes;
        // Without this, each offset from them gets a register.
        asm("" : "+l"(packed_));
        if (kInputItems) asm("" : "+l"(x_));
        reader_.next_slice();
    }

    // `item` counts from the first of the current slice, and may lie in a later one.
    __device__ void request(u32 slot, int item) {
        const int turns = item / kItems, within = item % kItems, column = turns * kTeam * kSlice;
        begin_slot();
        if (within < kInputItems) {
            request_inputs(slot, within / 2 * 8, column + within % 2 * 128, has_slice(turns));
        } else {
            const int tile = (within - kInputItems) / kTileItems,
                      half = (within - kInputItems) % kTileItems;
            request_weights(slot, 16 * tile, turns, half, has_slice(turns));
        }
        end_slot();
    }

    // Reuses the `slot` that `item` was read from, and moves on to the ring's next.
    __device__ void refill(u32 ring, u32& slot, int item) {
        __syncwarp();
        request(slot, item + kAhead);
        slot = slot + kSlotBytes == ring + kRingBytes ? ring : slot + kSlotBytes;
    }

    __device__ Reader::Scales take_tile(u32 ring, u32& slot, int tile, Reader::Codes& codes) {
        Reader::Scales scales;
#pragma unroll
        for (int half = 0; half < kTileItems; ++half) {
            await_oldest_slot();
            Reader::read_codes(slot, half, codes);
            if (half == 0) scales = reader_.scales_in(slot, tile, has_slice(1));
            refill(ring, slot, kInputItems + tile * kTileItems + half);
        }
        return scales;
    }

private:
    __device__ void request_inputs(u32 slot, int first, int column, bool wanted) {
#pragma unroll
        for (int row = 0; row < 8; row += 2) {
            copy_16(row / 2, slot + (lane_ ^ lane_ / 16 * 4) * 16 + row * 256,
                    x_ + (first + row) * COLUMNS + column, wanted && first + row < inputs_left_);
        }
    }

    __device__ void request_weights(u32 slot, int first, int turns, int half, bool wanted) {
        const u32 weights = first * COLUMNS + turns * kTeam * kSlice;
        if (HIGH_BITS && half) return reader_.request(*this, slot, weights, wanted);
        const bool has_piece = !IN_PLANES || 4 * half + lane_ % 8 / 2 < BITS;
        const u32 further = turns * kTeam * kSliceBytes + half * kItemBytes;
#pragma unroll
        for (int row = 0; row < 16; row += 4) {
            const u32 twist = IN_PLANES ? lane_ / 8 * 2 : lane_ / 8 ^ row % 8;
            copy_16(row / 4, slot + (lane_ ^ twist) * 16 + row * 128,
                    packed_ + (first + row) * kRowBytes + further, wanted && has_piece);
        }
        if (!HIGH_BITS) reader_.request(*this, slot, weights, wanted && !half);
    }

    Reader& reader_;
    const u16* x_;
    const u8* packed_;
    int inputs_left_;
    u32 lane_, slice_;
};
