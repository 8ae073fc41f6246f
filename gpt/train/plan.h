// Memory plans. A plan is measured by running the real code on a back end that does nothing, with arenas that
// only count, so there is no formula to keep in step with it.
#pragma once

#include "gpt/train/inputs.h"
#include "gpt/train/machine.h"
#include "gpt/train/recipe.h"

// Uses a model in every way that the real run will, once.
using Rehearsal = std::function<void(Model& model, int64_t batch)>;

struct Footprint {
    int64_t device, pinned, host;  // the arenas' bytes, on each rank
    int64_t state;                 // of those, the optimizer's
};

struct TrainingPlan : Plan {
    Footprint bytes;

    Arenas allocate(Machine machine) const;
    std::string describe(const DeviceInfo& device) const;
    double device_gib(const DeviceInfo& device) const;
};

// Follows the flags, and shrinks a micro-batch that they leave open until it fits. If none does, it fails
// with flags that would. `between_steps` rehearses validation and sampling.
TrainingPlan plan_training(const Options& options, const Inputs& inputs, const Recipe& recipe,
                           Machine machine, Type type, const Ranks& ranks, const Rehearsal& between_steps);

// A trained model with no gradients, optimizer or saved activations, in the memory that its rehearsal took.
struct LoadedModel {
    int64_t batch;
    Arena arena;
    std::optional<Model> model;

    LoadedModel(const Options& options, const Inputs& inputs, const OpenDevice& device, int64_t context,
                const Rehearsal& rehearse);
    LoadedModel(const LoadedModel&) = delete;
};
