// What a training run is to compute: all that its plan's cost depends on.
#pragma once

#include "gpt/train/checkpoint.h"
#include "gpt/train/inputs.h"

struct Job {
    Inputs inputs;
    Recipe recipe;
    bool samples;  // between steps

    std::vector<int64_t> bf16_sublayers;  // of an FP8 run; see fp8_choice.h

    // Refuses bad input, and flags that do not continue the run being resumed.
    Job(const Options& options, const std::optional<Checkpoint>& resumed, const Ranks& ranks);

    const Config& config() const { return inputs.model.config; }
    int64_t rank_rows(int ranks) const { return ceil_div(recipe.step_rows(), ranks); }
    RunIdentity identity(const std::string& plan = "") const;

    // Takes as much memory as validation and sampling will.
    void rehearse_pauses(Model& model, int64_t batch) const;
};
