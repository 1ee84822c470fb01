// What the kernels with Hopper's asynchronous products share.

// Waits until the barrier at a shared address has completed this phase.
__device__ void await_phase(u32 barrier, u32 phase) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
                 "@!p bra again;}" ::"r"(barrier),
                 "r"(phase % 2)
                 : "memory");
}

// Inputs in shared memory, in units of 16 bytes: their address, and the distance to the next piece.
// A piece has 16 bytes of each input.
__device__ u32 matrix_at(u32 address, u32 piece_bytes) {
    return (address & 0x3FFFF) / 16 | piece_bytes / 16 << 16;
}

// Adds the distance to the next eight inputs.
__device__ unsigned long long described(u32 matrix) { return matrix | 8ull << 32; }

// If operands were worked out after the fence, the assembler would wait for each product.
__device__ void fence_operands(uint4 (&weights)[4]) {
#pragma unroll
    for (uint4& four : weights)
        asm volatile("" : "+r"(four.x), "+r"(four.y), "+r"(four.z), "+r"(four.w));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
