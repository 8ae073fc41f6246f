// The folder that --out names: its checkpoints and its finished model. Only the first rank writes to it.
#pragma once

#include <future>

#include "gpt/train/checkpoint.h"
#include "gpt/train/inputs.h"
#include "gpt/train/optimizer.h"

std::optional<Checkpoint> newest_checkpoint(const fs::path& run);

class RunFolder {
public:
    // Fails if using the folder could overwrite anything. Writes nothing.
    RunFolder(const Options& options, const Ranks& ranks);
    RunFolder(const RunFolder&) = delete;

    // What --resume continues from, if anything.
    const std::optional<Checkpoint>& resumed() const { return resumed_; }

    // Creates the folder, and keeps other runs out of it.
    void claim(Saving saving);

    void save_checkpoint(Optimizer& optimizer, const RunIdentity& run, const Progress& progress);

    // Fails if the last checkpoint could not be written, and with `wait`, first waits until that is known.
    void check_saved(bool wait);

    void export_model(Optimizer& optimizer, const Inputs& inputs);

private:
    void lock();
    FlatValues collect(Optimizer& optimizer, size_t kind, int64_t size);
    void remove_old_checkpoints() const;

    const Options& options_;
    const Ranks& ranks_;
    fs::path path_;
    std::optional<FolderLock> lock_;
    std::optional<Checkpoint> resumed_;
    bool in_place_ = false;
    std::array<std::unique_ptr<float[]>, state_names.size()> copies_;
    std::future<void> saving_;  // last, so that its destructor waits for the write while the rest stands
};
