// Sends host integers to the device through pinned memory, so that the host can run ahead of it.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "kernels/backend.h"

class Staging {
public:
    // `to` is I32 [1, values.size()]. Waits only if the device has yet to read the slot whose turn it is.
    void upload(Backend& backend, std::span<const int32_t> values, Tensor to) {
        Slot& slot = slots_[turn_++ % slots_.size()];
        backend.finish(slot.read);
        if (slot.bytes < to.bytes()) slot = {backend.allocate(to.bytes(), Memory::pinned), to.bytes(), {}};
        const Tensor pinned{slot.memory.get(), Type::i32, to.rows, to.cols};
        std::ranges::copy(values, pinned.as<int32_t>());
        backend.copy(to, pinned);
        slot.read = backend.record();
    }

private:
    struct Slot {
        Allocation memory;
        int64_t bytes = 0;
        Event read;
    };
    std::array<Slot, 4> slots_;
    size_t turn_ = 0;
};
