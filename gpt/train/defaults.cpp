#include "gpt/train/defaults.h"

#include <algorithm>
#include <bit>

namespace {

// So that the printed recipe is the one that runs.
double two_digits(double value) {
    const double scale = std::pow(10, 1 - std::floor(std::log10(value)));
    return std::round(value * scale) / scale;
}

}  // namespace

// Steps grow with the data, so that small data still gives many updates.
int64_t default_step_rows(bool pretrained, int64_t seq, int64_t data_rows) {
    const int64_t wanted_steps = pretrained ? 200 : 2000;
    const int64_t least_tokens = pretrained ? 0 : 2048, most_tokens = pretrained ? 1 << 16 : 1 << 19;
    const auto rows = int64_t(std::bit_floor(uint64_t(data_rows / wanted_steps)));
    return std::max<int64_t>(1, std::clamp(rows, std::min(least_tokens / seq, data_rows), most_tokens / seq));
}

// Fine-tuning repeats small data until there are some hundreds of steps. From scratch, data is worth
// repeating about four times, until there are twenty tokens for each parameter.
double default_epochs(const ModelSource& model, int64_t data_tokens, int64_t step_tokens) {
    if (model.pretrained()) return std::min(std::ceil(400 * double(step_tokens) / double(data_tokens)), 3.0);
    return std::clamp(std::floor(20.0 * double(ParameterTable(model.config).count()) / double(data_tokens)),
                      1.0, 4.0);
}

// Large models are left to AdamW, which can be sharded and offloaded in pieces smaller than a matrix.
std::string default_optimizer(const ModelSource& model) {
    return model.pretrained() || ParameterTable(model.config).count() >= 1'000'000'000 ? "adamw" : "muon";
}

// The rate is inversely proportional to width. From scratch this gives GPT-3's at width 768.
Recipe adamw_defaults(const ModelSource& model) {
    const double width = double(model.config.width);
    return {
        .schedule = "cosine",
        .lr = two_digits(model.pretrained() ? std::min(0.04 / width, 1e-4) : std::min(0.46 / width, 3e-3)),
        .final_lr = 0.1,
        .weight_decay = model.pretrained() ? 0 : 0.1,
        .beta1 = 0.9,
        .beta2 = 0.95};
}

Recipe muon_defaults(const ModelSource& model, int64_t steps, int64_t step_tokens) {
    const Config& config = model.config;
    const double width = double(config.width);
    if (model.pretrained()) {
        // Every element moves as far as under AdamW. That takes it about a fifth of the rate in a step, and
        // Muon takes it 1 / sqrt(width) of the rate.
        Recipe recipe = adamw_defaults(model);
        const double adamw_lr = recipe.lr;
        recipe.lr = two_digits(adamw_lr * std::sqrt(width) / 5);
        recipe.embedding_rate = recipe.head_rate = recipe.vector_rate = adamw_lr / recipe.lr;
        recipe.momentum = 0.95;
        return recipe;
    }
    // Muon's step is the same at every width, relative to the weights. Long runs and noisy gradients want a
    // smaller one. Only long runs need decay, which then forgets over a quarter of the run or more.
    const double length = std::max(1.0, double(steps) / 1000),
                 noise = std::max(1.0, 16384 / double(step_tokens));
    const double lr = two_digits(0.035 / std::pow(length * noise, 0.25));

    // A tied embedding is as small as a head must be, so the blocks must add as little to it.
    const double narrowness = 1 / std::sqrt(width),
                 shallowness = std::min(1.0, std::sqrt(12 / double(config.layers)));
    return {.schedule = "trapezoid",
            .lr = lr,
            .final_lr = 0.05,
            .weight_decay = length > 2 ? two_digits(std::min(0.05, 4 / (lr * double(steps)))) : 0,
            .beta1 = 0.8,
            .beta2 = 0.997,  // so that a rare token's variance lasts until the token comes up again
            .momentum = length > 3 ? 0.95 : 0.9,
            .embedding_rate = 10,
            .head_rate = (config.tied ? 2.8 : 8.3) * narrowness,
            .vector_rate = config.out_bias ? 0.2 : 1,
            .residual_rate = (config.tied ? 3 * narrowness : 1) * shallowness};
}

// Every block starts as the identity.
FlatValues muon_starting_values(const Config& config, uint64_t seed) {
    ParameterTable table(config);
    for (Parameter& parameter : table.parameters) {
        const auto is = [&](Module Modules::* module) { return parameter.module == module; };
        if (!parameter.decays) continue;
        float& deviation = parameter.init_deviation;
        deviation = 1 / std::sqrt(float(config.width));
        if (is(&Modules::out) || is(&Modules::down)) deviation = 0;
        if (is(&Modules::head)) deviation = 1e-3f;
        if (!config.tied && (is(&Modules::tokens) || is(&Modules::positions))) deviation = 1;
    }
    return random_values(table, seed);
}
