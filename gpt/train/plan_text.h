// A plan in words, and in a checkpoint.
#pragma once

#include "gpt/train/plan.h"

// A line for the start of a run, and the table for --dry-run.
std::string describe_plan(const TrainingPlan& plan, const Hardware& hardware);
std::string plan_table(const TrainingPlan& plan, const Job& job, const Hardware& hardware);

// The planner's choices as JSON. They come back only on the kind of machine that they were made for.
std::string saved_plan(const Plan& plan, const Hardware& hardware);
std::optional<Plan> restore_plan(const std::string& saved, const Hardware& hardware);
