// Where one rank keeps everything that a bucket needs.
#pragma once

#include <array>

#include "gpt/train/buckets.h"

// Where a bucket's state lives, and what updates it.
enum class Site : uint8_t {
    device,    // no offload
    host,      // in host memory, updated by the host
    streamed,  // in host memory, but sent to the device and back for its update
};

// The FP32 state of each parameter, in this order.
constexpr std::array state_names{"master", "mean", "variance"};
constexpr size_t muon_state_kinds = 2;  // a matrix under Muon has no variance
using State = std::array<Tensor, state_names.size()>;
using StateValues = std::array<FlatValues, state_names.size()>;

struct Piece : Bucket {
    Tensor weights, gradients;  // on the device, covering `whole`
    Site site = Site::device;
    bool stays = false;  // its finished gradients are used where they lie, and are not downloaded

    // These cover `share`, and are absent if it is empty.
    State state = {};
    Tensor host_gradients = {}, host_weights = {};  // pinned; absent if they are not needed
};

struct Layout {
    Tensor weights;  // the whole flat range

    // Gradients lie in places. Each stage has its own, unless the plan's ring makes them take turns.
    std::vector<int> place;
    std::vector<Tensor> gradients;

    std::vector<std::vector<Piece>> pieces;  // like the two above, by stage
    bool one_stream;                         // see Plan

    Layout(Arenas& arenas, const Config& config, const Plan& plan, int rank, int ranks);

    int stages() const { return int(pieces.size()); }
    int64_t state_bytes() const;
};
