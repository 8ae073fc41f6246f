// One block of memory, handed out as a stack. An arena without memory only counts, so running the real code
// against one tells how large the real one must be.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/backend.h"

class Arena {
public:
    Arena() = default;
    Arena(Backend& backend, int64_t bytes, Memory where = Memory::device)
        : memory_(backend.allocate(bytes, where)), capacity_(bytes) {}

    Tensor take(Type type, int64_t rows, int64_t cols) {
        // A counting arena's tensors must look present, though nothing may read them.
        const uintptr_t base = memory_ ? reinterpret_cast<uintptr_t>(memory_.get()) : alignment;
        const Tensor tensor{reinterpret_cast<void*>(base + used_), type, rows, cols};
        used_ += round_up(tensor.bytes(), alignment);
        peak_ = std::max(peak_, used_);
        require(used_ <= capacity_, "internal error: the arena is smaller than its dry run");
        return tensor;
    }

    bool only_counts() const { return !memory_; }
    int64_t used() const { return used_; }
    int64_t peak() const { return peak_; }

    // Takes `bytes`, to be handed out on their own.
    Arena split_off(int64_t bytes) {
        Arena part;
        auto* first = static_cast<std::byte*>(take(Type::i32, 1, ceil_div(bytes, 4)).data);
        if (memory_) part.memory_ = Allocation(memory_, first);
        part.capacity_ = bytes;
        return part;
    }

    // Gives back, when it ends, whatever was taken during its life.
    class Scope {
    public:
        explicit Scope(Arena& arena) : arena_(arena), mark_(arena.used_) {}
        Scope(const Scope&) = delete;
        ~Scope() { arena_.used_ = mark_; }

    private:
        Arena& arena_;
        int64_t mark_;
    };

private:
    static constexpr int64_t alignment = 256;
    Allocation memory_;
    int64_t capacity_ = std::numeric_limits<int64_t>::max(), used_ = 0, peak_ = 0;
};
