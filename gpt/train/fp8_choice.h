// Which sublayers of an FP8 run stay in BF16. That comes before the plan, whose memory depends on it.
#pragma once

#include "gpt/train/hardware.h"
#include "gpt/train/job.h"

// Surveys weights that were trained outside this FP8 run, shows the result, and sets the job's list.
void choose_bf16_sublayers(Job& job, const std::optional<Checkpoint>& resumed, Backend& device,
                           const Hardware& hardware, const Ranks& ranks);
