// Any 256-entry code, made searchable in a work-group's local memory.
#pragma once

#include "math/codebook.h"
#include "sycl/launch.h"

namespace nybble {

struct ByteEncoder {
    SortedCode sorted;
    // The thresholds as a binary tree, level by level from index 1. In ascending order, all those
    // of an upper level would lie in one bank.
    float tree[kCodeSize];

    // Every work-item of the group must call this.
    void build(const Worker& worker, const float* code) {
        bool ascending = true;
        for (int i = worker.local_index(); i < kCodeSize; i += kGroupSize)
            ascending &= code[std::max(i - 1, 0)] <= code[i];
        ascending = sycl::all_of_group(worker.team(), ascending);
        for (int i = worker.local_index(); i < kCodeSize; i += kGroupSize) {
            const int rank = ascending ? i : rank_of(code, i);
            sorted.entries[rank] = code[i];
            sorted.code_of_rank[rank] = uint8_t(i);
        }
        worker.barrier();
        for (int i = worker.local_index(); i < kCodeSize - 1; i += kGroupSize)
            tree[(kCodeSize + i + 1) >> (sycl::ctz(i + 1) + 1)] = sorted.threshold(i);
        worker.barrier();
    }

    // Ties go to the lower entry.
    uint8_t nearest(float value) const {
        int node = 1;
        unroll<8>([&](int) { node = 2 * node + (tree[node] < value); });
        return sorted.code_of_rank[node - kCodeSize];
    }

private:
    // Equal entries keep their order.
    static int rank_of(const float* code, int index) {
        const int32_t key = ordered_bits(code[index] + 0.0f);
        int rank = 0;
        for (int i = 0; i < kCodeSize; ++i) {
            const int32_t other = ordered_bits(code[i] + 0.0f);
            rank += other < key || (other == key && i < index);
        }
        return rank;
    }
};

// Copies a code to local memory. Every work-item of the group must call this.
inline void copy_code(const Worker& worker, const float* code, float* copy) {
    for (int i = worker.local_index(); i < kCodeSize; i += kGroupSize) copy[i] = code[i];
    worker.barrier();
}

}  // namespace nybble
