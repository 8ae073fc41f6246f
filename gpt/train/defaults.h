// What suits a model, its data and the run's length, where no flag says. docs/pretraining.md lists them.
#pragma once

#include "gpt/train/recipe.h"

int64_t default_step_rows(bool pretrained, int64_t seq, int64_t data_rows);
double default_epochs(const ModelSource& model, int64_t data_tokens, int64_t step_tokens);
std::string default_optimizer(const ModelSource& model);

// These fill in the schedule, the rates and the decays.
Recipe adamw_defaults(const ModelSource& model);
Recipe muon_defaults(const ModelSource& model, int64_t steps, int64_t step_tokens);

FlatValues muon_starting_values(const Config& config, uint64_t seed);
