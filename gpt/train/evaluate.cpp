#include "gpt/train/evaluate.h"

#include <numbers>

namespace {

// Sums element by element, in the order of the ranks, so that all of them get the same bits.
template <class Number>
std::vector<Number> sum_over_ranks(const std::vector<Number>& mine, const Ranks& ranks) {
    std::vector<Number> sums(mine.size()), theirs(mine.size());
    for (const std::string& bytes : ranks.exchange(std::string(bytes_of(mine)))) {
        std::memcpy(theirs.data(), bytes.data(), bytes_of(theirs).size());
        for (size_t i = 0; i < sums.size(); ++i) sums[i] += theirs[i];
    }
    return sums;
}

// This rank's part of the first `rows` rows. The host adds up their losses, in double precision, only after a
// round of them, so that the device is seldom left waiting.
Scores score_rows(Model& model, const Inputs& inputs, int64_t rows, int64_t batch, const Ranks& ranks) {
    constexpr int64_t round = 64;
    Backend& backend = model.device().backend;
    Arena& arena = model.device().arena;
    const Arena::Scope scope(arena);
    const Tensor loss_sum = arena.take(Type::f32, 1, 1);

    Scores scores;
    for (int64_t first = ranks.rank() * batch; first < rows;) {
        backend.run(Zero{loss_sum});
        for (int64_t i = 0; i < round && first < rows; ++i, first += ranks.size() * batch) {
            const std::vector<int64_t> indices =
                inputs.val->ordered_rows(first, std::min(batch, rows - first));
            const Batch data = inputs.val->batch(indices);
            model.evaluate(data, loss_sum);
            scores.tokens += inputs.val->count_targets(indices);
            if (inputs.tokenizer) scores.bytes += count_target_bytes(data, *inputs.tokenizer);
        }
        float sum = 0;
        backend.copy({&sum, Type::f32, 1, 1}, loss_sum);
        backend.finish(backend.record());
        scores.loss_sum += sum;
    }
    return scores;
}

// The mean losses of the first `rows` rows of HellaSwag; zero for those of other ranks.
std::vector<float> score_endings(Model& model, const Inputs& inputs, int64_t rows, int64_t batch,
                                 const Ranks& ranks) {
    std::vector<float> losses(rows);
    for (int64_t first = ranks.rank() * batch; first < rows; first += ranks.size() * batch) {
        const Batch data =
            inputs.hellaswag->batch(first, std::min(batch, rows - first), inputs.hellaswag_length());
        std::ranges::copy(mean_row_losses(data, model.token_losses(data)), &losses[first]);
    }
    return losses;
}

// As many tokens as a batch of the data has.
int64_t hellaswag_batch(const Inputs& inputs, int64_t batch) {
    return std::clamp<int64_t>(batch * inputs.seq / inputs.hellaswag_length(), 1, inputs.hellaswag->rows());
}

}  // namespace

double Scores::bits_per_byte() const { return loss_sum / std::numbers::ln2 / double(bytes); }

Scores evaluate(Model& model, const Inputs& inputs, int64_t rows, int64_t batch, const Ranks& ranks) {
    Scores scores;
    if (inputs.val) {
        const Scores mine = score_rows(model, inputs, std::min(rows, inputs.val->rows()), batch, ranks);
        const auto sums =
            sum_over_ranks<double>({double(mine.tokens), double(mine.bytes), mine.loss_sum}, ranks);
        scores = {int64_t(sums[0]), int64_t(sums[1]), sums[2]};
    }
    if (inputs.hellaswag) {
        const auto mine =
            score_endings(model, inputs, inputs.hellaswag->rows(), hellaswag_batch(inputs, batch), ranks);
        scores.hellaswag = inputs.hellaswag->accuracy(sum_over_ranks(mine, ranks));
    }
    return scores;
}

void rehearse_evaluation(Model& model, const Inputs& inputs, int64_t batch) {
    if (inputs.val) score_rows(model, inputs, std::min(batch, inputs.val->rows()), batch, {});
    if (inputs.hellaswag)
        score_endings(model, inputs, hellaswag_batch(inputs, batch), hellaswag_batch(inputs, batch), {});
}
