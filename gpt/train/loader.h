// Each step's micro-batches, read on another thread while the step before runs.
#pragma once

#include <future>

#include "gpt/train/inputs.h"
#include "gpt/train/recipe.h"
#include "gpt/train/trainer.h"

class Loader {
public:
    Loader(const Dataset& data, const Recipe& recipe, const Plan& plan, const Ranks& ranks,
           int64_t first_step);

    StepData next();

private:
    StepData read(int64_t step) const;
    void read_ahead();

    const Dataset& data_;
    const Recipe& recipe_;
    int64_t micro_batches_, rank_, ranks_, step_;
    std::future<StepData> ahead_;
};
