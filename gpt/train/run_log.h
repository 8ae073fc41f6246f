// What a run tells of itself: log.jsonl, TensorBoard's events, and the progress line.
#pragma once

#include <fstream>

#include "gpt/train/checkpoint.h"
#include "gpt/train/evaluate.h"
#include "gpt/train/tensorboard.h"
#include "gpt/train/trainer.h"

class RunLog {
public:
    // Forgets what the log says of the steps after `start`, which are about to be run again.
    RunLog(const fs::path& folder, const RunIdentity& run, const Progress& start, double peak_flops,
           double memory_gib, const Ranks& ranks);

    void step(const Progress& progress, const StepResult& result, double seconds);
    void validation(int64_t step, const Scores& scores);

private:
    void write(const nlohmann::ordered_json& line);

    const RunIdentity& run_;
    const Ranks& ranks_;
    Progress start_;
    double peak_flops_, memory_gib_, last_shown_ = 0;
    fs::path path_;
    std::ofstream file_;
    std::optional<EventFile> events_;
};

// The line that `eval` prints.
std::string scores_json(const Scores& scores);
