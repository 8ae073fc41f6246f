// What one rank computes with.
#pragma once

#include "gpt/model/model.h"
#include "kernels/collectives.h"

struct Machine {
    Backend& device;
    Backend& host;  // runs the offloaded part of the optimizer
    Collectives& collectives;

    // Holds one stream back until another has done what it has been given so far.
    void order(Stream earlier, Stream later) const { device.wait(later, device.record(earlier)); }
};

// Everything that training keeps. Empty, the arenas count; see dry_run.h.
struct Arenas {
    Arena device, pinned, host;
};

// How a step is computed. None of it changes the result beyond rounding.
struct Plan {
    Type type = Type::f32;
    int64_t batch = 1;          // the most rows in a micro-batch
    int64_t micro_batches = 1;  // in a step, on each rank
    int64_t context = 0;        // the longest row that the model will see
    Tiling tiling = {};
    int64_t bucket_size = 1 << 22;  // elements

    bool offload = false;
    double streamed_share = 0;  // of the offloaded state, which the device updates and not the host
    int ring = 0;               // blocks whose gradients the device holds at once; zero for all

    bool fp8 = false;   // the matmuls of training take FP8 operands
    bool muon = false;  // the recipe's choice, on which buckets and state depend

    std::vector<int64_t> bf16_sublayers = {};  // in spite of `fp8`

    // Whether all work is the compute stream's. Then passes need no events, and can be replayed whole.
    bool one_stream(int ranks) const { return ranks == 1 && !offload; }
};
