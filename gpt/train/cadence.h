// When a run validates, samples and saves.
#pragma once

#include <chrono>
#include <utility>

#include "gpt/train/inputs.h"
#include "gpt/train/recipe.h"

class Stopwatch {
public:
    double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

    // The seconds so far, after which it starts again.
    double lap() {
        const Clock::time_point start = std::exchange(start_, Clock::now());
        return std::chrono::duration<double>(start_ - start).count();
    }

private:
    using Clock = std::chrono::steady_clock;
    Clock::time_point start_ = Clock::now();
};

// Every rank gets the same answers.
class Cadence {
public:
    Cadence(const Options& options, const Inputs& inputs, const Recipe& recipe, int64_t batch,
            const Ranks& ranks)
        : options_(options),
          ranks_(ranks),
          steps_(recipe.steps),
          // By default validation takes about a twentieth of the run's time, or less.
          val_every_(inputs.val || inputs.hellaswag
                         ? options.val_every.value_or(std::max<int64_t>(50, steps_ / 20))
                         : 0),
          val_rows_(options.val_batches ? *options.val_batches * batch * ranks.size()
                                        : 8 * recipe.step_rows()) {}

    int64_t val_rows() const { return val_rows_; }
    bool validates(int64_t step) const { return due(step, val_every_); }
    bool samples(int64_t step) const { return due(step, options_.sample_every); }

    bool saves(int64_t step, bool stopping) {
        if (options_.out.empty()) return false;
        const bool late = !options_.checkpoint_every && ranks_.any(unsaved_.seconds() > 15 * 60);
        const bool saves = late || stopping || due(step, options_.checkpoint_every.value_or(steps_)) ||
                           due(step, options_.keep_every);
        if (saves) unsaved_.lap();
        return saves;
    }

private:
    bool due(int64_t step, int64_t every) const { return every && (step % every == 0 || step == steps_); }

    const Options& options_;
    const Ranks& ranks_;
    int64_t steps_, val_every_, val_rows_;
    Stopwatch unsaved_;
};
