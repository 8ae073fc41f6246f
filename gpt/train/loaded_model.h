// A trained model with no gradients, optimizer or saved activations, in the memory that its rehearsal took.
#pragma once

#include "gpt/model/model.h"
#include "gpt/train/hardware.h"
#include "gpt/train/inputs.h"
#include "gpt/train/replay.h"

// Uses a model in every way that the real run will, once.
using Rehearsal = std::function<void(Model& model, int64_t batch)>;

struct LoadedModel {
    std::unique_ptr<Backend> device;
    ReplayingBackend replaying{*device};
    int64_t nominal_batch;  // what --val-batches counts in
    int64_t batch;          // what fits
    Arena arena;
    std::optional<Model> model;

    LoadedModel(const Options& options, const Inputs& inputs, const Ranks& ranks, int64_t context,
                const Rehearsal& rehearse);
    LoadedModel(const LoadedModel&) = delete;
};
