// A GPU makes a token in less time than a sort of the vocabulary takes, so this only scans it, in vectors.
#include "gpt/model/sampler.h"

#include <functional>
#include <vector>

#include "gpt/random.h"
#include "kernels/cpu/parallel.h"
#include "kernels/error.h"

namespace {

// The index at which the weights' running sum passes `goal`, which is left with what remains of it. Rounding
// may carry the goal past the end, but never onto a weight of zero.
int64_t find_running_sum(std::span<const float> weights, double& goal) {
    int64_t found = 0;
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
        if (weights[i] > 0) found = i;
        if (goal < weights[i]) break;
        goal -= weights[i];
    }
    return found;
}

float sum_above(std::span<const float> weights, float floor) {
    return cpu::sum_of(std::ssize(weights), [&](int64_t i) { return weights[i] > floor ? weights[i] : 0; });
}

// An index, as likely as its weight: first a run of them, then one inside it.
int64_t draw(std::span<const float> weights, uint64_t bits) {
    constexpr size_t run = 512;
    const auto run_at = [&](size_t first) {
        return weights.subspan(first, std::min(run, weights.size() - first));
    };
    std::vector<float> sums;
    double goal = 0;
    for (size_t first = 0; first < weights.size(); first += run)
        goal += sums.emplace_back(sum_above(run_at(first), 0));
    require(goal > 0, "the model's logits are not finite; its weights are damaged or its training diverged");
    goal *= double(bits >> 11) * 0x1p-53;
    const int64_t first = find_running_sum(sums, goal) * int64_t(run);
    return first + find_running_sum(run_at(first), goal);
}

void drop_below(std::span<float> weights, float floor) {
    for (float& weight : weights) weight = weight < floor ? 0 : weight;
}

int64_t choose(std::span<float> logits, const Sampling& sampling, uint64_t seed) {
    const std::span<float> weights = logits;
    const float most = cpu::max_of(logits.data(), std::ssize(logits));
    if (sampling.temperature == 0) {
        for (float& logit : logits) logit = logit == most ? 1 : 0;
        return draw(weights, 0);  // the first of equals
    }
    const float temperature = sampling.temperature;
    for (float& logit : logits) logit = exponential((logit - most) / temperature);
    if (sampling.top_k > 0 && sampling.top_k < std::ssize(weights)) {
        std::vector<float> best(sampling.top_k);
        std::partial_sort_copy(weights.begin(), weights.end(), best.begin(), best.end(), std::greater());
        drop_below(weights, best.back());
    }
    if (sampling.top_p >= 1) return draw(weights, seed);

    // If likelier tokens already fill the nucleus, the one drawn is outside it, as are all less likely.
    const float nucleus = sampling.top_p * sum_above(weights, 0);
    for (uint64_t attempt = 0;; ++attempt) {
        const int64_t token = draw(weights, random_bits(seed, attempt));
        const float likelier = sum_above(weights, weights[token]);
        if (likelier == 0 || likelier < nucleus) return token;
        drop_below(weights, std::nextafter(weights[token], 2.0f));
    }
}

}  // namespace

int32_t sample_token(std::span<float> logits, const Sampling& sampling, int64_t index) {
    if (sampling.vocab > 0) logits = logits.first(std::min<size_t>(sampling.vocab, logits.size()));
    int64_t token = 0;
    cpu::vectorized([&] { token = choose(logits, sampling, random_bits(sampling.seed, index)); });
    return int32_t(token);
}
