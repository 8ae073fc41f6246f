// A checkpoint is a folder with a safetensors file for each kind of state, by parameter name, and a
// checkpoint.json with everything else. Any device, ranks and plan can resume it.
#pragma once

#include "gpt/files.h"
#include "gpt/train/layout.h"
#include "gpt/train/recipe.h"

// How far a run has come. The position in the data follows from the step and the recipe.
struct Progress {
    int64_t step = 0;
    int64_t updates = 0;  // the steps that were not skipped
    double seconds = 0;   // spent in steps

    std::optional<Fp8State> fp8 = {};
};

// What makes two runs the same run.
struct RunIdentity {
    Config config;
    Recipe recipe;
    std::string data;       // the fingerprint of the rows trained on
    std::string date;       // of the run's start, which a chat template may have written into those rows
    std::string plan = {};  // JSON from `saved_plan`; a resumed run may change it, and old ones have none
};

// Training goes on while a copy of the state is written. A lone rank that offloads has all of the state on
// its host already, so it can do without the copy's memory, and wait for the disk instead.
enum class Saving : bool { from_copy, in_place };

struct Checkpoint {
    fs::path folder;
    RunIdentity run;
    Progress progress;
    std::array<uint32_t, state_names.size()> checksums{};

    // Fails, naming the difference, unless `now` continues this run.
    void check_continued_by(const RunIdentity& now) const;

    // Verifies the files, and maps them.
    StateValues state() const;
};

Checkpoint read_checkpoint(const fs::path& folder);

// Parses the text of a checkpoint.json. `folder` is named in errors, and is not read.
Checkpoint parse_checkpoint(std::string_view text, const fs::path& folder);

// Fills an existing folder.
void write_checkpoint(const fs::path& folder, const RunIdentity& run, const Progress& progress,
                      const StateValues& state);
