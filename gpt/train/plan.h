// The planner: it settles what the flags leave open, so that a run fits its memory and loses the least speed.
// See docs/memory.md.
#pragma once

#include "gpt/train/dry_run.h"
#include "gpt/train/hardware.h"

constexpr std::array recompute_names{"none", "mlp", "block"};

struct TrainingPlan : Plan {
    Footprint bytes;       // of the rank that takes the most
    int64_t saving_bytes;  // that the first rank's host holds while it writes a checkpoint or the model
    Saving saving = Saving::from_copy;
    bool kept = false;  // from the run being resumed
};

// If no plan fits, fails with flags that would.
TrainingPlan plan_training(const Options& options, const Job& job, const Hardware& hardware,
                           const std::optional<Checkpoint>& resumed);

// Fails if other programs hold memory that the plan needs.
Arenas allocate_arenas(const TrainingPlan& plan, const Job& job, const Hardware& hardware, Machine machine,
                       const Ranks& ranks);

// The micro-batch where memory is no limit. --val-batches counts in these, so that no plan changes a result.
int64_t nominal_batch(const Options& options, const Job& job, const Hardware& hardware);
