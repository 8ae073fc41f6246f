#include "gpt/train/run_log.h"

#include <unistd.h>

#include <format>
#include <iostream>
#include <nlohmann/json.hpp>

#include "gpt/words.h"

using nlohmann::ordered_json;

namespace {

ordered_json scores_fields(const Scores& scores, const std::string& prefix) {
    ordered_json fields = ordered_json::object();
    if (scores.tokens) fields[prefix + "loss"] = scores.loss();
    if (scores.tokens) fields[prefix + "perplexity"] = std::exp(scores.loss());
    if (scores.bytes) fields[prefix + "bits_per_byte"] = scores.bits_per_byte();
    if (scores.hellaswag) fields["hellaswag"] = *scores.hellaswag;
    return fields;
}

}  // namespace

RunLog::RunLog(const fs::path& folder, const RunIdentity& run, const Progress& start, double peak_flops,
               double memory_gib, const Ranks& ranks)
    : run_(run), ranks_(ranks), start_(start), peak_flops_(peak_flops), memory_gib_(memory_gib) {
    if (folder.empty() || ranks.rank()) return;
    path_ = folder / "log.jsonl";
    if (fs::exists(path_)) {
        size_t kept = 0;
        std::ifstream old(path_);
        for (std::string text; start.step && std::getline(old, text) && !old.eof(); kept += text.size() + 1) {
            const auto line = ordered_json::parse(text, nullptr, false);
            if (line.is_object() && line.value("step", ordered_json()) > start.step) break;
        }
        fs::resize_file(path_, kept);
    }
    file_.open(path_, std::ios::app);
    require(file_.good(), "cannot write ", path_.string(), " (", std::strerror(errno),
            "): choose another --out");
    events_.emplace(folder, start.step ? start.step + 1 : 0);
}

void RunLog::write(const ordered_json& line) {
    if (ranks_.rank()) return;
    if (path_.empty()) {
        if (!isatty(STDOUT_FILENO)) std::cout << line.dump() + "\n" << std::flush;
        return;
    }
    file_ << line.dump() + "\n" << std::flush;
    require(file_.good(), "cannot write ", path_.string(), " (", std::strerror(errno),
            "): make room, then --resume");
    events_->write(line);
}

void RunLog::step(const Progress& progress, const StepResult& result, double seconds) {
    const Recipe& recipe = run_.recipe;
    const double lr = recipe.update(progress.step).adamw.lr, speed = double(recipe.step_tokens) / seconds;
    const double mfu = speed * run_.config.training_flops(recipe.seq) / (peak_flops_ * ranks_.size());
    const char* skipped = !result.targets    ? "no targets"
                          : result.misfit    ? "the FP8 scales did not settle"
                          : !result.finite() ? "the gradient is not finite"
                                             : nullptr;

    // A number that is not finite, such as the MFU of a device whose peak is unknown, becomes null.
    ordered_json line = {
        {"step", progress.step},         {"loss", result.loss},       {"lr", lr},
        {"grad_norm", result.grad_norm}, {"tokens_per_s", speed},     {"mfu", mfu},
        {"seconds", progress.seconds},   {"memory_gib", memory_gib_}, {"targets", result.targets}};
    if (result.redone) line["redone"] = result.redone;
    if (skipped) line["skipped"] = skipped;
    write(line);

    const int64_t done = progress.step - start_.step, left = recipe.steps - progress.step;
    if (done > 10 && left && !skipped && !result.redone && progress.seconds < last_shown_ + 1) return;
    last_shown_ = progress.seconds;
    say(ranks_, std::format("step {}/{} | loss {:.4f} | norm {:.3f} | lr {:.2e} | {:.1f} ms | {:.0f} "
                            "tokens/s | {}{} left{}{}",
                            progress.step, recipe.steps, result.loss, result.grad_norm, lr, 1000 * seconds,
                            speed, peak_flops_ > 0 ? std::format("{:.1f}% MFU | ", 100 * mfu) : "",
                            clock_time((progress.seconds - start_.seconds) / double(done) * double(left)),
                            result.redone ? " | redone with new FP8 scales" : "",
                            skipped ? concat(" | skipped: ", skipped) : ""));
}

void RunLog::validation(int64_t step, const Scores& scores) {
    ordered_json line = {{"step", step}};
    line.update(scores_fields(scores, "val_"));
    write(line);
    say(ranks_, concat("step ", step, '/', run_.recipe.steps,
                       scores.tokens ? std::format(" | val loss {:.4f}", scores.loss()) : "",
                       scores.bytes ? std::format(" | {:.4f} bits per byte", scores.bits_per_byte()) : "",
                       scores.hellaswag ? std::format(" | HellaSwag {:.2f}%", 100 * *scores.hellaswag) : ""));
}

std::string scores_json(const Scores& scores) {
    ordered_json line = scores_fields(scores, "");
    line["tokens"] = scores.tokens;
    return line.dump();
}
