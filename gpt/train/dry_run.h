// What a plan costs. The real trainer runs on a simulated machine, with arenas that only count, so there is
// no formula to keep in step with it.
#pragma once

#include "gpt/train/job.h"
#include "gpt/train/simulation.h"

// The bytes that one rank takes.
struct Footprint {
    int64_t device, pinned, host;  // the arenas
    int64_t state;                 // of those, the optimizer's

    // Of the device's arena. The rest is the optimizer's state, and the room that offload updates it in.
    int64_t weights, gradients, activations;

    int64_t page_tables;  // on a GPU, for the pinned memory
    int64_t on_device() const { return device + page_tables; }
};

Footprint measure_memory(const Job& job, const Plan& plan, const SimulatedRank& rank);

// Of one step, in a run that is under way.
double estimate_seconds(const Job& job, const Plan& plan, const SimulatedRank& rank);

// A dry run builds a real batch, so it too has its limits.
void check_batch(int64_t batch, int64_t seq);
