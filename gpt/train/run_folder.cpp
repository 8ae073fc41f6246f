#include "gpt/train/run_folder.h"

#include <charconv>
#include <format>
#include <map>

namespace {

constexpr const char* trash_name = ".train_gpt_discarded";

// By step. Folders that are being written or removed have other names.
std::map<int64_t, fs::path> list_checkpoints(const fs::path& run) {
    std::map<int64_t, fs::path> checkpoints;
    if (!fs::is_directory(run / "checkpoints")) return checkpoints;
    for (const fs::path& path : fs::directory_iterator(run / "checkpoints")) {
        const std::string name = path.filename(), prefix = "step_";
        const char* end = name.data() + name.size();
        int64_t step = 0;
        if (name.starts_with(prefix) && std::from_chars(&name[prefix.size()], end, step).ptr == end &&
            step > 0)
            checkpoints[step] = path;
    }
    return checkpoints;
}

// Takes a folder away in one move, so that no half of it is ever left under its name.
void discard(const fs::path& folder) {
    const fs::path trash = folder.parent_path() / trash_name;
    fs::remove_all(trash);
    fs::rename(folder, trash);
    fs::remove_all(trash);
}

// Makes a folder appear under its name whole and on disk, or not at all. If it exists, as the model of a run
// that was extended does, each file is replaced in that way, and any that the user has added stay.
void publish(const fs::path& folder, const std::function<void(const fs::path&)>& fill) {
    const fs::path partial = folder.parent_path() / ".train_gpt_partial";
    fs::remove_all(partial);
    fs::create_directories(partial);
    try {
        fill(partial);
    } catch (const std::exception&) {
        fs::remove_all(partial);
        throw;
    }
    sync_folder(partial);
    if (fs::exists(folder)) {
        for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(partial), {}))
            fs::rename(file, folder / file.filename());
        sync_folder(folder);
        fs::remove(partial);
    } else {
        fs::rename(partial, folder);
    }
    sync_folder(folder.parent_path());
}

bool same_place(const fs::path& a, const fs::path& b) {
    return fs::exists(a) && fs::exists(b) && fs::equivalent(a, b);
}

bool lies_in(const fs::path& path, const fs::path& folder) {
    std::error_code not_a_path;
    return fs::is_directory(folder, not_a_path) && *fs::relative(fs::absolute(path), folder).begin() != "..";
}

}  // namespace

std::optional<Checkpoint> newest_checkpoint(const fs::path& run) {
    const std::map<int64_t, fs::path> checkpoints = list_checkpoints(run);
    return checkpoints.empty() ? std::nullopt : std::optional(read_checkpoint(checkpoints.rbegin()->second));
}

RunFolder::RunFolder(const Options& options, const Ranks& ranks)
    : options_(options), ranks_(ranks), path_(options.out) {
    if (path_.empty()) return;
    require(!fs::exists(path_) || fs::is_directory(path_), options.out,
            " is a file: pass --out with a folder");
    require(find_preset(options.model) ||
                !(same_place(options.model, path_) || same_place(options.model, path_ / "model")),
            "--out ", options.out, " holds the model that this run starts from: choose another --out");
    for (const auto* sources : {&options.train, &options.val})
        for (const std::string& source : *sources)
            require(!lies_in(path_, source), "--out ", options.out, " lies in the data folder ", source,
                    ", where the run's own files would be read as data: choose an --out outside it");
    if (fs::exists(path_)) lock();

    const std::map<int64_t, fs::path> checkpoints = list_checkpoints(path_);
    const bool logged = fs::exists(path_ / "log.jsonl") && !fs::is_empty(path_ / "log.jsonl");
    require(!checkpoints.empty() || !fs::exists(path_ / "model"), options.out,
            " already holds a model, and no checkpoint to resume from: choose another --out");
    require(options.resume || (checkpoints.empty() && !logged), options.out,
            " already holds a run: pass --resume to continue it, or choose another --out");
    resumed_ = newest_checkpoint(path_);

    const std::string step = std::to_string(resumed_ ? resumed_->progress.step : 0);
    for (const std::string& other : ranks.exchange(step))
        require(other == step, "the ranks see different checkpoints in ", options.out,
                ": put it on a file system that all the machines share");
}

void RunFolder::lock() {
    if (ranks_.rank() || lock_) return;
    lock_.emplace(path_, concat("another train_gpt is running in ", options_.out,
                                ": stop it, or choose another --out"));
}

void RunFolder::claim(Saving saving) {
    in_place_ = saving == Saving::in_place;
    if (path_.empty() || ranks_.rank()) return;
    std::error_code error;
    fs::create_directories(path_, error);
    require(!error, "cannot create ", options_.out, " (", error.message(), "): choose another --out");
    lock();
    fs::remove_all(path_ / "checkpoints" / trash_name);  // what a kill left half removed
}

FlatValues RunFolder::collect(Optimizer& optimizer, size_t kind, int64_t size) {
    if (in_place_) return optimizer.state_in_place(kind);
    if (ranks_.rank()) size = 0;
    if (!copies_[kind]) copies_[kind] = std::make_unique_for_overwrite<float[]>(size);
    const std::span flat(copies_[kind].get(), size);
    optimizer.collect(kind, flat);
    return [flat](int64_t first, std::span<float> values) {
        std::ranges::copy(flat.subspan(first, values.size()), values.begin());
    };
}

void RunFolder::save_checkpoint(Optimizer& optimizer, const RunIdentity& run, const Progress& progress) {
    check_saved(true);
    StateValues state;
    for (size_t kind = 0; kind < state.size(); ++kind)
        state[kind] = collect(optimizer, kind, ParameterTable(run.config).size());
    if (ranks_.rank()) return;
    saving_ = std::async(std::launch::async, [=, this] {
        publish(path_ / "checkpoints" / std::format("step_{:08}", progress.step),
                [&](const fs::path& folder) { write_checkpoint(folder, run, progress, state); });
        remove_old_checkpoints();
    });
    if (in_place_) saving_.wait();
}

void RunFolder::remove_old_checkpoints() const {
    const std::map<int64_t, fs::path> checkpoints = list_checkpoints(path_);
    int64_t excess = int64_t(checkpoints.size()) - options_.keep;
    for (const auto& [step, folder] : checkpoints)
        if (excess-- > 0 && !(options_.keep_every && step % options_.keep_every == 0)) discard(folder);
}

void RunFolder::check_saved(bool wait) {
    if (!saving_.valid() || (!wait && saving_.wait_for(std::chrono::seconds(0)) != std::future_status::ready))
        return;
    try {
        saving_.get();
    } catch (const std::exception& error) {
        fail("a checkpoint was not saved, though any earlier ones are intact for --resume: ", error.what());
    }
}

void RunFolder::export_model(Optimizer& optimizer, const Inputs& inputs) {
    if (path_.empty()) return;
    // Where the last checkpoint found no room, the smaller model still may.
    if (saving_.valid()) saving_.wait();
    const FlatValues master = collect(optimizer, 0, ParameterTable(inputs.model.config).size());
    if (ranks_.rank()) return;
    publish(path_ / "model", [&](const fs::path& folder) { inputs.export_to(folder, master); });
    say(ranks_, "wrote " + (path_ / "model").string());
    check_saved(true);
}
