// What a run computes. The same recipe, model and data give the same run on any device and any number of
// ranks.
#pragma once

#include "gpt/model/model_files.h"
#include "gpt/train/optimizer.h"
#include "gpt/train/options.h"

struct Recipe {
    int64_t seq = 0, step_tokens = 0, steps = 0, seed = 0;
    std::string schedule;
    int64_t warmup = 0;
    double lr = 0, final_lr = 0, weight_decay = 0, clip = 0, beta1 = 0, beta2 = 0;
    std::string optimizer = "adamw";

    // So many of the first steps take the starts of several rows in place of each whole one.
    int64_t short_steps = 0;
    static constexpr int64_t short_rows_in_one = 4;

    // No flag sets these: see UpdateSettings.
    double momentum = 0, embedding_rate = 1, head_rate = 1, vector_rate = 1, residual_rate = 1;

    bool muon() const { return optimizer == "muon"; }
    int64_t step_rows() const { return step_tokens / seq; }
    UpdateSettings update(int64_t step) const;  // steps count from 1
    FlatValues starting_values(const ModelSource& model) const;

    // As the flags that would ask for it.
    std::string describe() const;
};

// Takes each setting from the flags, or else from the run being resumed, or else from what suits the model
// and the `data_rows` rows of `seq` tokens.
Recipe choose_recipe(const Options& options, const Recipe* resumed, const ModelSource& model, int64_t seq,
                     int64_t data_rows, int ranks);
