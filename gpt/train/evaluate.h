// Loss and HellaSwag accuracy, for `eval` and during training. The ranks share the rows.
#pragma once

#include "gpt/model/model.h"
#include "gpt/train/inputs.h"

struct Scores {
    int64_t tokens = 0, bytes = 0;  // no bytes without a tokenizer
    double loss_sum = 0;
    std::optional<double> hellaswag;

    double loss() const { return loss_sum / double(tokens); }
    double bits_per_byte() const;
};

// Scores the first `rows` rows of the validation data, and HellaSwag, in batches of `batch` rows.
Scores evaluate(Model& model, const Inputs& inputs, int64_t rows, int64_t batch, const Ranks& ranks);

// Takes as much memory as `evaluate` would, in one batch of each kind.
void rehearse_evaluation(Model& model, const Inputs& inputs, int64_t batch);
