#include "gpt/train/job.h"

#include "gpt/train/evaluate.h"
#include "gpt/train/prompter.h"

Job::Job(const Options& options, const std::optional<Checkpoint>& resumed, const Ranks& ranks)
    : inputs(options, options.recipe.seq.value_or(resumed ? resumed->run.recipe.seq : 0), ranks,
             resumed ? resumed->run.date : ""),
      recipe(choose_recipe(options, resumed ? &resumed->run.recipe : nullptr, inputs.model, inputs.seq,
                           inputs.train->rows(), std::max(ranks.size(), int(options.ranks)))),
      samples(options.sample_every > 0) {
    if (resumed && resumed->progress.fp8) bf16_sublayers = resumed->progress.fp8->bf16_sublayers;
    if (resumed && !options.dry_run) resumed->check_continued_by(identity());
}

RunIdentity Job::identity(const std::string& plan) const {
    return {config(), recipe, inputs.train->fingerprint(), inputs.date, plan};
}

void Job::rehearse_pauses(Model& model, int64_t batch) const {
    rehearse_evaluation(model, inputs, batch);
    if (samples) Prompter::rehearse(model);
}
