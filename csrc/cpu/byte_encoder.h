// The nearest entry of any 256-entry code, with one gather a value.
//
// A float's top 16 bits name its cell. Nearly every cell holds at most one threshold, so a word
// for each cell can give that threshold's low 16 bits and the codes on both sides of it. Values
// in a crowded cell are searched for instead.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/simd.h"
#include "math/codebook.h"

namespace nybble {

class ByteEncoder {
public:
    // Building takes about 50 microseconds, so a thread keeps the encoders that it used last.
    // A reference stays valid while no more than one other code is asked for.
    static const ByteEncoder& of(const float* code) {
        thread_local ByteEncoder recent[2];
        thread_local int newest = 0;
        if (!recent[newest].encodes(code)) newest ^= 1;
        if (!recent[newest].encodes(code)) recent[newest].build(code);
        return recent[newest];
    }

    const SortedCode& sorted() const { return sorted_; }

    // The codes are in the low byte of each lane.
    Int nearest(Float values) const {
        const Unsigned key = ordered(Int(values));
        const Int cell = gather(cells_.data(), Int(key >> 16));
        Int codes = Int(key & 0xffff) > Int(Unsigned(cell) >> 16) ? cell >> 8 : cell;
        if (has_crowded_cells_ && any(cell == kCrowded)) {
            for (int lane = 0; lane < kLanes; ++lane) codes[lane] = sorted_.nearest(values[lane]);
        }
        return codes;
    }

private:
    // No other cell has the last possible threshold and two different codes.
    static constexpr int32_t kCrowded = int32_t(0xffff0100);

    // Unsigned integers that order as the floats do.
    static Unsigned ordered(Int bits) { return Unsigned(bits ^ (bits >> 31 | INT32_MIN)); }
    static uint32_t ordered(float value) { return ordered(Int(broadcast(value)))[0]; }

    bool encodes(const float* code) const {
        return !cells_.empty() && std::memcmp(code, code_, sizeof code_) == 0;
    }

    void sort(const float* code) {
        std::iota(sorted_.code_of_rank, sorted_.code_of_rank + kCodeSize, 0);
        std::stable_sort(sorted_.code_of_rank, sorted_.code_of_rank + kCodeSize, [&](int a, int b) {
            return ordered(code[a] + 0.0f) < ordered(code[b] + 0.0f);
        });
        for (int rank = 0; rank < kCodeSize; ++rank)
            sorted_.entries[rank] = code[sorted_.code_of_rank[rank]];
    }

    void build(const float* code) {
        cells_.resize(1 << 16);
        std::copy_n(code, kCodeSize, code_);
        sort(code);
        has_crowded_cells_ = false;
        int rank = 0;
        const auto next_threshold = [&]() -> uint64_t {
            return rank < kCodeSize - 1 ? ordered(sorted_.threshold(rank)) : UINT64_MAX;
        };
        uint64_t next = next_threshold();
        for (uint32_t cell = 0; cell < cells_.size(); ++cell) {
            const uint32_t below = sorted_.code_of_rank[rank];
            const uint64_t first = next >> 16 == cell ? next : 0xffff;
            bool crowded = false;
            for (; next >> 16 <= cell; ++rank, next = next_threshold()) crowded |= next != first;
            const uint32_t above = (first & 0xffff) == 0xffff ? below : sorted_.code_of_rank[rank];
            cells_[cell] = crowded ? kCrowded : int32_t(uint32_t(first) << 16 | above << 8 | below);
            has_crowded_cells_ |= crowded;
        }
    }

    float code_[kCodeSize];
    SortedCode sorted_;
    std::vector<int32_t> cells_;
    bool has_crowded_cells_;
};

}  // namespace nybble
