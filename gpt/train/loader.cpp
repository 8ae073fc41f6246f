#include "gpt/train/loader.h"

Loader::Loader(const Dataset& data, const Recipe& recipe, const Plan& plan, const Ranks& ranks,
               int64_t first_step)
    : data_(data),
      recipe_(recipe),
      micro_batches_(plan.micro_batches),
      rank_(ranks.rank()),
      ranks_(ranks.size()),
      step_(first_step) {
    read_ahead();
}

StepData Loader::next() {
    StepData data = ahead_.get();
    read_ahead();
    return data;
}

void Loader::read_ahead() {
    if (step_ <= recipe_.steps) ahead_ = std::async(std::launch::async, &Loader::read, this, step_++);
}

// A step's rows depend on the recipe alone. They are dealt out as evenly as they go.
StepData Loader::read(int64_t step) const {
    const int64_t count = recipe_.step_rows(), parts = ranks_ * micro_batches_;
    const std::vector<int64_t> rows = data_.shuffled_rows(recipe_.seed, (step - 1) * count, count);
    StepData data{.targets = data_.count_targets(rows)};
    for (int64_t part = rank_ * micro_batches_; part < (rank_ + 1) * micro_batches_; ++part) {
        std::vector<int64_t> mine(rows.begin() + count * part / parts,
                                  rows.begin() + count * (part + 1) / parts);
        if (mine.empty()) mine.push_back(no_row);  // every rank must take part in every pass's collectives
        data.micro_batches.push_back(data_.batch(mine));
    }
    return data;
}
