// Copies from global memory into a ring of SLOTS slots in shared memory, which a warp has to
// itself.

// The conditions are predicates: a branch would keep the lookups around it from overlapping.
#define IF_WANTED(instruction) "{.reg .pred p; setp.ne.u32 p, %2, 0; @p " instruction ";}"

#if IS_TURING
// It has no asynchronous copy, and room for one slot. The copies of two items wait in registers.
constexpr int kAhead = 2;

class Copier {
public:
    __device__ void copy_16(int index, u32 to, const void* from, bool wanted) {
        if (wanted) newer_[index].data = __ldg(static_cast<const uint4*>(from));
        newer_[index].to = wanted ? to : 0;
    }

    __device__ void copy_4(int index, u32 to, const void* from, bool wanted) {
        if (wanted) newer_[index].data.x = __ldg(static_cast<const u32*>(from));
        newer_[index].to = wanted ? to : 0;
    }

    // In unrolled code this only renames registers.
    __device__ void begin_slot() {
#pragma unroll
        for (int index = 0; index < 5; ++index) {
            const Copy spent = older_[index];
            older_[index] = newer_[index];
            newer_[index] = {spent.data, 0};
        }
    }

    __device__ void end_slot() {}

    __device__ void await_oldest_slot() {
#pragma unroll
        for (int index = 0; index < 5; ++index) {
            const Copy& copy = older_[index];
            void* to = __cvta_shared_to_generic(copy.to);
            if (copy.to && NESTED && index == 4) *static_cast<u32*>(to) = copy.data.x;
            if (copy.to && !(NESTED && index == 4)) *static_cast<uint4*>(to) = copy.data;
        }
        __syncwarp();
    }

private:
    struct Copy {
        uint4 data;
        u32 to;  // 0 is the table's address, so it can mean that nothing waits
    } older_[5] = {}, newer_[5] = {};
};

__device__ void copy_for_later(float* to, const float* from) { *to = *from; }

__device__ void await_all_copies() {}
#else
constexpr int kAhead = SLOTS;

struct Copier {
    __device__ void begin_slot() {}

    __device__ void copy_16(int, u32 to, const void* from, u32 wanted) {
        asm volatile(IF_WANTED("cp.async.cg.shared.global [%0], [%1], 16")
                     :
                     : "r"(to), "l"(from), "r"(wanted)
                     : "memory");
    }

    __device__ void copy_4(int, u32 to, const void* from, u32 wanted) {
        asm volatile(IF_WANTED("cp.async.ca.shared.global [%0], [%1], 4")
                     :
                     : "r"(to), "l"(from), "r"(wanted)
                     : "memory");
    }

    __device__ void end_slot() { asm volatile("cp.async.commit_group;" ::: "memory"); }

    __device__ void await_oldest_slot() {
        asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 1) : "memory");
        __syncwarp();
    }
};

__device__ void copy_for_later(float* to, const float* from) {
    Copier().copy_4(0, shared_address(to), from, true);
}

__device__ void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif
