#include "gpt/train/recipe.h"

#include <algorithm>
#include <numbers>

#include "gpt/train/defaults.h"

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
    if (recipe.schedule == "trapezoid") left = std::min(1.0, (1 - done) / 0.65);  // level, and then linear
    return recipe.final_lr + (1 - recipe.final_lr) * left;
}

}  // namespace

UpdateSettings Recipe::update(int64_t step) const {
    // Early gradients go stale sooner.
    const double current_momentum = momentum - 0.1 * std::max(0.0, 1 - double(step) / 300);
    return {{float(lr * rate_factor(*this, step)), float(beta1), float(beta2), muon() ? 1e-10f : 1e-8f,
             float(weight_decay)},
            float(current_momentum),
            float(embedding_rate),
            float(head_rate),
            float(vector_rate),
            float(residual_rate)};
}

FlatValues Recipe::starting_values(const ModelSource& model) const {
    return model.pretrained() || !muon() ? model.starting_values(seed)
                                         : muon_starting_values(model.config, seed);
}

std::string Recipe::describe() const {
    return concat("--seq ", seq, " --step-tokens ", step_tokens, " --steps ", steps, " --optimizer ",
                  optimizer, " --lr ", lr, " --warmup ", warmup, " --schedule ", schedule, " --final-lr ",
                  final_lr, " --weight-decay ", weight_decay, " --clip ", clip, " --beta1 ", beta1,
                  " --beta2 ", beta2, " --seed ", seed,
                  short_steps ? concat(" --short-steps ", short_steps) : "");
}

Recipe choose_recipe(const Options& options, const Recipe* resumed, const ModelSource& model, int64_t seq,
                     int64_t data_rows, int ranks) {
    const RecipeFlags& flags = options.recipe;
    Recipe recipe{.seq = seq};
    const auto choose = [&](auto setting, const auto& flag, const auto& by_default) {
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
    choose(&Recipe::short_steps, flags.short_steps, 0);
    // Attention pads rows to multiples of 128, so other short rows would take more memory than was planned.
    require(!recipe.short_steps || seq % (128 * Recipe::short_rows_in_one) == 0,
            "--short-steps needs a --seq that 512 divides: change one, or leave out the other");
    // A rate means nothing without its optimizer. Given alone it is AdamW's, as in llm.c.
    choose(&Recipe::optimizer, flags.optimizer, flags.lr ? "adamw" : default_optimizer(model));

    const Recipe usual =
        recipe.muon() ? muon_defaults(model, recipe.steps, recipe.step_tokens) : adamw_defaults(model);
    choose(&Recipe::warmup, flags.warmup, std::min<int64_t>(recipe.steps / 20, 700));
    choose(&Recipe::schedule, flags.schedule, usual.schedule);
    choose(&Recipe::lr, flags.lr, usual.lr);
    choose(&Recipe::final_lr, flags.final_lr, usual.final_lr);
    choose(&Recipe::weight_decay, flags.weight_decay, usual.weight_decay);
    choose(&Recipe::clip, flags.clip, 1);
    choose(&Recipe::beta1, flags.beta1, usual.beta1);
    choose(&Recipe::beta2, flags.beta2, usual.beta2);
    for (const auto setting : {&Recipe::momentum, &Recipe::embedding_rate, &Recipe::head_rate,
                               &Recipe::vector_rate, &Recipe::residual_rate})
        choose(setting, std::optional<double>(), usual.*setting);
    return recipe;
}
