// How a matmul's epilogue reaches global memory. Each warp moves its own 16 x 64 patches through its own
// slots of shared memory, so that no warp waits for another.
#pragma once

#include "kernels/cuda/tma.cuh"

constexpr int patch_values = 32, patch_pairs = 16;  // of one thread
constexpr int patch_bytes = warp_rows * panel_row_bytes;

template <class Epilogue>
class Patches {
public:
    static constexpr int load_slots = Epilogue::load_slots, store_slots = Epilogue::store_slots;
    using Slots = unsigned char[load_slots + store_slots][patch_bytes];

    __device__ Patches(Slots& memory, Barrier* loaded) : memory_(shared_address(memory)), loaded_(loaded) {}

    // A tile's n-th request is met by its n-th receive, and it makes a multiple of `load_slots` of them. A
    // slot may be requested again after a store has followed its receive: the store's fence frees it.
    __device__ void request(int nth, const CUtensorMap& map, Box box) {
        if (!elect_one()) return;
        loaded_[nth % load_slots].arrive_expecting(patch_bytes);
        load_box(load_slot(nth), map, box, loaded_[nth % load_slots]);
    }

    __device__ void receive(int nth, uint32_t (&pairs)[patch_pairs]) {
        loaded_[nth % load_slots].wait(parity_);
        load_rows<warp_rows>(pairs, load_slot(nth), 0);
        parity_ ^= nth % load_slots == load_slots - 1;
    }

    __device__ void store(const CUtensorMap& map, Box box, const uint32_t (&pairs)[patch_pairs]) {
        const uint32_t slot = memory_ + stored_++ % store_slots * patch_bytes;
        await_stores_read<store_slots - 1>();
        __syncwarp();
        store_rows<warp_rows>(slot, pairs);
        if (elect_one()) store_box(map, box, slot);
    }

private:
    __device__ uint32_t load_slot(int nth) const {
        return memory_ + (store_slots + nth % load_slots) * patch_bytes;
    }

    const uint32_t memory_;
    Barrier* const loaded_;
    unsigned stored_ = 0, parity_ = 0;
};
