#include "gpt/train/loader.h"

#include <algorithm>

namespace {

// The first `length` tokens of each row.
Batch cut_short(const Batch& whole, int64_t length) {
    Batch batch{whole.rows, length};
    for (int64_t row = 0; row < whole.rows; ++row)
        for (int64_t at = row * whole.length; at < row * whole.length + length; ++at) {
            batch.inputs.push_back(whole.inputs[at]);
            batch.targets.push_back(whole.targets[at]);
            batch.positions.push_back(whole.positions[at]);
            if (whole.documents.empty()) continue;
            batch.documents.push_back(whole.documents[2 * at]);
            batch.documents.push_back(std::min(whole.documents[2 * at + 1], int32_t(length)));
        }
    return batch;
}

int64_t count_targets(const Batch& batch) {
    return std::ssize(batch.targets) - std::ranges::count(batch.targets, masked_target);
}

}  // namespace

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

// A step's rows depend on the recipe alone. They are dealt out as evenly as they go. Short steps draw theirs
// from a shuffle of their own, and leave the later steps as they would have been.
StepData Loader::read(int64_t step) const {
    const bool is_short = step <= recipe_.short_steps;
    const int64_t split = is_short ? Recipe::short_rows_in_one : 1;
    const int64_t count = recipe_.step_rows() * split, parts = ranks_ * micro_batches_;
    const std::vector<int64_t> rows =
        data_.shuffled_rows(is_short ? ~recipe_.seed : recipe_.seed, (step - 1) * count, count);
    const auto batch = [&](const std::vector<int64_t>& some) {
        return is_short ? cut_short(data_.batch(some), recipe_.seq / split) : data_.batch(some);
    };
    StepData data{.targets = is_short ? count_targets(batch(rows)) : data_.count_targets(rows)};
    for (int64_t part = rank_ * micro_batches_; part < (rank_ + 1) * micro_batches_; ++part) {
        std::vector<int64_t> mine(rows.begin() + count * part / parts,
                                  rows.begin() + count * (part + 1) / parts);
        if (mine.empty()) mine.push_back(no_row);  // every rank must take part in every pass's collectives
        data.micro_batches.push_back(batch(mine));
    }
    return data;
}
