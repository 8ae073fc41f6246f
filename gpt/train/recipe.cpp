#include "gpt/train/recipe.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "gpt/train/tuning.h"

namespace {

// The share of the peak learning rate. Decay reaches `final_lr` just after the last step, so that no step is
// wasted on a rate of zero.
double rate_factor(const Recipe& recipe, int64_t step) {
    if (step <= recipe.warmup) return double(step) / double(recipe.warmup);
    const double done = double(step - 1 - recipe.warmup) / double(recipe.steps - recipe.warmup);
    double left = 1;
    if (recipe.schedule == "cosine") left = 0.5 * (1 + std::cos(std::numbers::pi * done));
    if (recipe.schedule == "linear") left = 1 - done;
    if (recipe.schedule == "wsd") {  // level, and then 1 - sqrt over the run's last fifth
        const double start = std::max(double(recipe.warmup), 0.8 * double(recipe.steps));
        left = 1 - std::sqrt(std::max(0.0, double(step - 1) - start) / (double(recipe.steps) - start));
    }
    if (recipe.schedule == "trapezoid")
        left = std::pow(std::min(1.0, (1 - done) / tuning("FALL", 0.65)), tuning("POWER", 1));
    return recipe.final_lr + (1 - recipe.final_lr) * left;
}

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

// Inversely proportional to width, to two digits. From scratch this gives GPT-3's rate at width 768.
double default_lr(const ModelSource& model) {
    const double width = double(model.config.width);
    const double rate = model.pretrained() ? std::min(0.04 / width, 1e-4) : std::min(0.46 / width, 3e-3);
    const double scale = std::pow(10, 1 - std::floor(std::log10(rate)));
    return std::round(rate * scale) / scale;
}

}  // namespace

int64_t Recipe::rows_in(int64_t step) const {
    const double share = std::lerp(tuning("RAMP", 1), 1.0,
                                   std::min(1.0, double(step - 1) / double(steps) / tuning("RAMP_END", 1)));
    return std::max<int64_t>(1, std::llround(share * double(step_rows())));
}

UpdateSettings Recipe::update(int64_t step) const {
    const double batch_factor = std::pow(double(rows_in(step)) / double(step_rows()), tuning("RAMP_LR", 0));
    const double now =
        std::lerp(tuning("MOMENTUM0", 0.85), momentum,
                  std::min(1.0, double(step) / (tuning("MOMENTUM_RISE", 0.4) * double(steps))));
    return {{float(lr * rate_factor(*this, step) * batch_factor), float(beta1), float(beta2),
             muon() ? float(tuning("EPS", 1e-10)) : 1e-8f, float(weight_decay)},
            float(now),
            float(embedding_rate),
            float(head_rate),
            float(vector_rate),
            float(residual_rate)};
}

FlatValues Recipe::starting_values(const ModelSource& model) const {
    if (model.pretrained() || !muon()) return model.starting_values(seed);
    ParameterTable table(model.config);
    for (Parameter& parameter : table.parameters) {
        const auto is = [&](Module Modules::*module) { return parameter.module == module; };
        float& deviation = parameter.init_deviation;
        if (is(&Modules::query_norm) || is(&Modules::key_norm)) parameter.init_mean = float(tuning("QK", 1));
        if (!parameter.decays) continue;
        if (is(&Modules::tokens) || is(&Modules::positions))
            deviation = float(model.config.tied ? tuning("TIED_STD", 0.02) : tuning("EMBED_STD", 1));
        else if (is(&Modules::head))
            deviation = float(tuning("HEAD_STD", 1e-3));
        else
            deviation = float(is(&Modules::out) || is(&Modules::down) ? tuning("OUT_STD", 0)
                              : is(&Modules::up)                      ? tuning("UP_STD", 1)
                                                                      : tuning("QKV_STD", 1)) /
                        std::sqrt(float(parameter.cols));
        if (is(&Modules::head) && tuning("HEAD_COPY", 0)) parameter.name = "tokens.weight";
    }
    if (!tuning("SIGNS", 0)) return random_values(table, seed);
    const int64_t gains = table.stages[0].decay_end, width = model.config.width;
    return [=, values = random_values(table, seed)](int64_t first, std::span<float> out) {
        values(first, out);
        for (int64_t at = std::max(first, gains); at < std::min(first + std::ssize(out), gains + width); ++at)
            out[at - first] = float(tuning("SIGNS", 0)) * (at % 2 ? -1.0f : 1.0f);
    };
}

std::string Recipe::describe() const {
    return concat("--seq ", seq, " --step-tokens ", step_tokens, " --steps ", steps, " --optimizer ",
                  optimizer, " --lr ", lr, " --warmup ", warmup, " --schedule ", schedule, " --final-lr ",
                  final_lr, " --weight-decay ", weight_decay, " --clip ", clip, " --beta1 ", beta1,
                  " --beta2 ", beta2, " --seed ", seed);
}

Recipe choose_recipe(const Options& options, const Recipe* resumed, const ModelSource& model, int64_t seq,
                     int64_t data_rows, int ranks) {
    const RecipeFlags& flags = options.recipe;
    Recipe recipe{.seq = seq};
    const auto choose = [&](auto setting, const auto& flag, auto by_default) {
        recipe.*setting = flag ? *flag : resumed ? resumed->*setting : by_default;
    };

    // As in llm.c, --batch alone means one micro-batch a step.
    const int64_t rows = options.plan.batch ? *options.plan.batch * ranks
                                            : default_step_rows(model.pretrained(), seq, data_rows);
    choose(&Recipe::step_tokens, flags.step_tokens, rows * seq);
    require(recipe.step_tokens % seq == 0, "a step of ", recipe.step_tokens,
            " tokens is not a whole number of rows of ", seq, ": pass --step-tokens ",
            round_up(recipe.step_tokens, seq));

    const auto steps_in = [&](double epochs) {
        return std::max<int64_t>(1, std::ceil(epochs * double(data_rows) / double(recipe.step_rows())));
    };
    choose(&Recipe::steps, flags.epochs ? steps_in(*flags.epochs) : flags.steps,
           steps_in(default_epochs(model, data_rows * seq, recipe.step_tokens)));
    choose(&Recipe::seed, flags.seed, 0);
    choose(&Recipe::optimizer, flags.optimizer, "adamw");
    const bool muon = recipe.muon();
    const std::optional<double> no_flag;
    choose(&Recipe::momentum, no_flag, muon ? tuning("MOMENTUM", 0.95) : 0);
    choose(&Recipe::embedding_rate, no_flag, muon ? tuning("EMBED", 10) : 1);
    choose(&Recipe::head_rate, no_flag,
           muon ? tuning("HEAD", 0.3) * std::pow(768 / double(model.config.width), 0.5) : 1);
    choose(&Recipe::vector_rate, no_flag, muon ? tuning("VECTOR", 1) : 1);
    choose(&Recipe::residual_rate, no_flag, muon ? tuning("RESIDUAL", 1) : 1);
    choose(&Recipe::schedule, flags.schedule, muon ? "trapezoid" : "cosine");
    choose(&Recipe::warmup, flags.warmup, std::min<int64_t>(recipe.steps / 20, 700));
    choose(&Recipe::lr, flags.lr, muon ? 0.035 : default_lr(model));
    choose(&Recipe::final_lr, flags.final_lr, muon ? 0.05 : 0.1);
    choose(&Recipe::weight_decay, flags.weight_decay, model.pretrained() || muon ? 0 : 0.1);
    choose(&Recipe::clip, flags.clip, 1);
    choose(&Recipe::beta1, flags.beta1, muon ? 0.8 : 0.9);
    choose(&Recipe::beta2, flags.beta2, muon ? 0.96 : 0.95);
    return recipe;
}
