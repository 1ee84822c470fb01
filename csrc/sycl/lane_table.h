// Small tables that are read without touching memory.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble {

// A table of 16 entries, one in each lane. All lanes of the sub-group must read it together.
template <class T> class LaneTable {
public:
    template <class Worker>
    LaneTable(const Worker& worker, const Pack<T, 16>& entries) : sub_group_(worker.sub_group()) {
        static_assert(kLanes % 16 == 0);
        // An index that differs among lanes would make a device copy the kernel's arguments to
        // memory, and a choice among the entries would become such an index.
        uint32_t bits = 0;
        unroll<16>(
            [&](int i) { bits |= (worker.lane() & 15) == i ? bit_cast<uint32_t>(entries[i]) : 0; });
        entry_ = bit_cast<T>(bits);
    }

    // Only the low four bits of `index` count.
    T operator[](uint32_t index) const {
#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
        // The shuffle reads five bits, and lanes 16 to 31 repeat the table: that saves the mask.
        return bit_cast<T>(__nvvm_shfl_sync_idx_i32(~0u, bit_cast<int32_t>(entry_), index, 31));
#else
        return sycl::select_from_group(sub_group_, entry_, index & 15);
#endif
    }

private:
    sycl::sub_group sub_group_;
    T entry_;
};

}  // namespace nybble
