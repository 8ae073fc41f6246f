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
    static constexpr int slot_bytes = Epilogue::slot_bytes;
    using Slots = unsigned char[load_slots + store_slots][slot_bytes];

    __device__ Patches(Slots& memory, Barrier* loaded) : memory_(shared_address(memory)), loaded_(loaded) {}

    // A tile's n-th request is met by its n-th receive, and it makes a multiple of `load_slots` of them. A
    // slot may be requested again after a store has followed its receive: the store's fence frees it.
    __device__ void request(int nth, const CUtensorMap& map, Box box) {
        if (!elect_one()) return;
        loaded_[nth % load_slots].arrive_expecting(slot_bytes);
        load_box(load_slot(nth), map, box, loaded_[nth % load_slots]);
    }

    // Requests as many of a tile's patches as there are slots, and has the others brought into the cache.
    template <int Total>
    __device__ void request_first(const CUtensorMap& map, const auto& box_of) {
#pragma unroll
        for (int nth = 0; nth < load_slots; ++nth) request(nth, map, box_of(nth));
#pragma unroll
        for (int nth = load_slots; nth < Total; ++nth) {
            if (elect_one()) prefetch_box(map, box_of(nth));
        }
    }

    // Returns where the patch lies.
    __device__ uint32_t receive(int nth) {
        loaded_[nth % load_slots].wait(parity_);
        parity_ ^= nth % load_slots == load_slots - 1;
        return load_slot(nth);
    }

    // Stores a patch that was changed where it lies. Its slot is free after `await_stores_read`.
    __device__ void send_back(int nth, const CUtensorMap& map, Box box) {
        fence_for_accelerator();
        __syncwarp();
        if (elect_one()) store_box(map, box, load_slot(nth));
    }

    // Returns the next slot to store from, once it is free.
    __device__ uint32_t claim() {
        await_stores_read<store_slots - 1>();
        __syncwarp();
        return memory_ + stored_++ % store_slots * slot_bytes;
    }

    __device__ void store(const CUtensorMap& map, Box box, const uint32_t (&pairs)[patch_pairs]) {
        const uint32_t slot = claim();
        store_rows<warp_rows>(slot, pairs);
        if (elect_one()) store_box(map, box, slot);
    }

private:
    __device__ uint32_t load_slot(int nth) const {
        return memory_ + (store_slots + nth % load_slots) * slot_bytes;
    }

    const uint32_t memory_;
    Barrier* const loaded_;
    unsigned stored_ = 0, parity_ = 0;
};
