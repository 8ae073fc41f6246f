// Hopper's ways for the warps of a block, and the blocks of a cluster, to wait for each other.
#pragma once

#include "kernels/cuda/fragments.cuh"

constexpr int hopper_shared_bytes = 227 << 10;

// A barrier in shared memory. A phase ends when its arrivals, and the bytes that they announced, are all in.
class Barrier {
public:
    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    __device__ void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                     : "memory");
    }

    // At this barrier's twin in the given block of the cluster.
    __device__ void arrive_in(int block) {
        asm volatile(
            "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
            "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
            "r"(block)
            : "memory");
    }

    // Until a phase of this parity has ended. A new barrier acts as if an odd one just had.
    __device__ void wait(int parity) {
        asm volatile(
            "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
            "@!ended bra again; }" ::"r"(address()),
            "r"(parity)
            : "memory");
    }

    __device__ uint32_t address() const { return shared_address(this); }

private:
    uint64_t state_;
};

// A place in a ring of buffers.
template <int Slots>
struct Cursor {
    int slot = 0, parity = 0;

    __device__ void step() {
        if (++slot == Slots) slot = 0, parity ^= 1;
    }
    __device__ void skip(int count) {
        parity ^= (slot + count) / Slots % 2;
        slot = (slot + count) % Slots;
    }
};

// The barriers of a ring that one thread fills and others drain.
template <int Slots>
struct Ring {
    Barrier filled[Slots], drained[Slots];

    __device__ void init(int drainers) {
        for (int slot = 0; slot < Slots; ++slot) {
            filled[slot].init(1);
            drained[slot].init(drainers);
        }
    }
    __device__ void await_room(Cursor<Slots> at) { drained[at.slot].wait(at.parity ^ 1); }
    __device__ void await_data(Cursor<Slots> at) { filled[at.slot].wait(at.parity); }
};

// Between initialising barriers and the synchronisation that publishes them.
__device__ __forceinline__ void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Warpgroups take turns on the tensor cores: one waits for its turn, and another grants it.
__device__ __forceinline__ void await_turn(int warpgroup) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(2 * warpgroup_threads) : "memory");
}

__device__ __forceinline__ void grant_turn(int warpgroup) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + warpgroup), "n"(2 * warpgroup_threads) : "memory");
}

// True in one thread of a converged warp, in a way that the compiler knows to be a single thread.
__device__ __forceinline__ bool elect_one() {
    int elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
    return elected;
}
