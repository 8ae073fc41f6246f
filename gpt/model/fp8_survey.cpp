#include "gpt/model/fp8_survey.h"

#include <numeric>

namespace {

// Ordinary rounding spreads its harm over all sublayers. One that stands out is losing its signal, and
// training would go on to change it blindly.
constexpr double tolerable_harm = 0.15, tolerable_own_harm = 0.05;

double harm_between(const std::vector<float>& exact, const std::vector<float>& rounded) {
    double sum = 0;
    for (size_t i = 0; i < exact.size(); ++i) sum += std::abs(rounded[i] - exact[i]);
    return sum / double(exact.size());
}

}  // namespace

Fp8Survey survey_fp8(Model& model, const Batch& batch) {
    const Arena::Scope scope(model.device().arena);
    const Scales scales(model.device(), model.config());
    const auto losses_with = [&](const Scales& some) {
        std::vector<float> losses;
        some.settle(model.device(), [&] { losses = model.token_losses(batch, some); });
        return losses;
    };
    const std::vector<float> exact = losses_with({});
    const auto harm_without = [&](const std::vector<int64_t>& spared) {
        return harm_between(exact, losses_with(scales.without(spared)));
    };

    // Weights that are not finite give a harm that is not either, and are left for training to report.
    Fp8Survey survey;
    survey.harm = survey.harm_left = harm_without({});
    if (!(survey.harm > tolerable_own_harm)) return survey;

    std::vector<int64_t> sublayers(sublayer_count(model.config()));
    std::ranges::iota(sublayers, 0);
    std::vector<double> own_harm;
    for (const int64_t sublayer : sublayers) {
        std::vector<int64_t> others = sublayers;
        others.erase(others.begin() + sublayer);
        own_harm.push_back(harm_without(others));
    }
    std::ranges::stable_sort(sublayers, std::greater(), [&](int64_t sublayer) { return own_harm[sublayer]; });
    const double median = own_harm[sublayers[sublayers.size() / 2]];
    const auto stands_out = [&](double harm) { return harm > std::max(tolerable_own_harm, 1.5 * median); };

    // Bisects for how many of the worst to spare. Sparing all of them does no harm.
    survey.bf16_sublayers = sublayers, survey.harm_left = 0;
    int64_t too_few = std::ranges::count_if(own_harm, stands_out) - 1;
    while (too_few + 1 < std::ssize(survey.bf16_sublayers)) {
        const int64_t count = std::midpoint(too_few, std::ssize(survey.bf16_sublayers));
        const std::vector worst(sublayers.begin(), sublayers.begin() + count);
        const double harm = harm_without(worst);
        if (harm <= tolerable_harm)
            survey.bf16_sublayers = worst, survey.harm_left = harm;
        else
            too_few = count;
    }
    std::ranges::sort(survey.bf16_sublayers);
    return survey;
}
