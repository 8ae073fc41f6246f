// The commands: train, eval, sample and tokenize. See docs/pretraining.md, or run with --help.
#include <iostream>
#include <random>

#include "gpt/text/tokenize.h"
#include "gpt/train/cadence.h"
#include "gpt/train/fp8_choice.h"
#include "gpt/train/loaded_model.h"
#include "gpt/train/loader.h"
#include "gpt/train/plan_text.h"
#include "gpt/train/prompter.h"
#include "gpt/train/replay.h"
#include "gpt/train/run_folder.h"
#include "gpt/train/run_log.h"
#include "gpt/train/signals.h"
#include "kernels/cpu/spinning.h"

namespace {

constexpr int most_failures_in_a_row = 5;

void train(const Options& options, const Ranks& ranks) {
    // What to compute. Bad input is refused here, before anything is written.
    const std::unique_ptr<Backend> device = open_device(options, ranks), host = open_cpu();
    const Hardware hardware(options, device->info(), ranks);
    say(ranks, hardware.describe());
    RunFolder folder(options, ranks);
    const std::optional<Checkpoint>& resumed = folder.resumed();
    Job job(options, resumed, ranks);
    const Inputs& inputs = job.inputs;
    const Recipe& recipe = job.recipe;
    const auto prompter = job.samples ? std::optional(Prompter(inputs, options)) : std::nullopt;
    say(ranks, "recipe: " + recipe.describe());

    // How to compute it.
    if (hardware.fp8) choose_bf16_sublayers(job, resumed, *device, hardware, ranks);
    const TrainingPlan plan = plan_training(options, job, hardware, resumed);
    const RunIdentity run = job.identity(saved_plan(plan, hardware));
    say(ranks, describe_plan(plan, hardware));
    const std::unique_ptr<Collectives> collectives = ranks.connect(*device);
    ReplayingBackend replaying(*device);
    const Machine machine{plan.one_stream(ranks.size()) ? replaying : *device, *host, *collectives};
    Arenas arenas = allocate_arenas(plan, job, hardware, machine, ranks);

    // Where to start.
    Progress progress = resumed ? resumed->progress : Progress{};
    Loader loader(*inputs.train, recipe, plan, ranks, progress.step + 1);
    Trainer trainer(machine, arenas, run.config, plan);
    Optimizer& optimizer = trainer.optimizer();
    optimizer.load(resumed ? resumed->state() : StateValues{recipe.starting_values(inputs.model)},
                   progress.updates);
    if (progress.fp8) trainer.load_fp8_peaks(progress.fp8->peaks);
    if (resumed) say(ranks, "resuming from " + resumed->folder.string());
    if (options.out.empty()) say(ranks, "no --out, so nothing will be saved");

    folder.claim(plan.saving);
    catch_stop_signals();
    RunLog log(options.out, run, progress, hardware.device.peak_flops,
               hardware.allocated_gib(plan.bytes.device), ranks);
    Cadence cadence(options, inputs, recipe, nominal_batch(options, job, hardware), ranks);
    const auto validate = [&] {
        log.validation(progress.step,
                       evaluate(trainer.updated_model(), inputs, cadence.val_rows(), plan.batch, ranks));
    };
    if (inputs.model.pretrained() && !resumed && cadence.validates(0)) validate();

    Stopwatch watch;
    for (int failures = 0; progress.step < recipe.steps;) {
        const int64_t step = ++progress.step;
        const StepResult result = trainer.step(loader.next(), recipe.update(step), float(recipe.clip));
        if (result.targets) failures = result.finite() ? 0 : failures + 1;

        // While steps fail, a new checkpoint would only push out a good one.
        const bool stopping = ranks.any(stop_requested()) && step < recipe.steps;
        const bool saves = cadence.saves(step, stopping) && !failures;
        const bool pauses = saves || cadence.validates(step) || cadence.samples(step);

        // An update usually overlaps the next step, and is timed with it. A pause is no part of any step.
        if (pauses) trainer.updated_model();
        const double seconds = watch.lap();
        progress.seconds += seconds;
        progress.updates = optimizer.updates();
        log.step(progress, result, seconds);
        require(failures < most_failures_in_a_row, "the gradient was not finite for ", failures,
                " steps in a row: lower --lr, and --resume from a checkpoint or start again");

        if (cadence.validates(step)) validate();
        if (cadence.samples(step) && ranks.rank() == 0)
            prompter->sample(trainer.updated_model(), recipe.seed + step, std::cerr);
        if (saves) progress.fp8 = trainer.fp8_state();
        if (saves) folder.save_checkpoint(optimizer, run, progress);
        if (step < recipe.steps) folder.check_saved(stopping);
        if (stopping)
            return say(ranks, concat("stopped after step ", step, saves ? ": continue with --resume" : ""));
        if (pauses) watch.lap();
    }
    folder.export_model(optimizer, inputs);
}

void check_output() {
    require(std::cout.flush().good(), "cannot write to standard output: check where it is redirected");
}

void dry_run(const Options& options) {
    const Hardware hardware(options);
    const Ranks alone;
    say(alone, hardware.describe());
    const std::optional<Checkpoint> resumed = options.resume ? newest_checkpoint(options.out) : std::nullopt;
    const Job job(options, resumed, alone);
    if (!options.recipe.step_tokens && !options.plan.batch && !resumed)
        say(alone, "note: no --step-tokens, so this is the step that a large corpus gets");
    if (hardware.fp8 && job.inputs.model.pretrained() && !resumed)
        say(alone, "note: the run may keep some sublayers in BF16, which takes more memory than this plan");
    std::cout << plan_table(plan_training(options, job, hardware, resumed), job, hardware);
    check_output();
}

void eval(const Options& options, const Ranks& ranks) {
    const Inputs inputs(options, options.recipe.seq.value_or(0), ranks);
    LoadedModel loaded(options, inputs, ranks, std::max(inputs.seq, inputs.hellaswag_length()),
                       [&](Model& model, int64_t batch) { rehearse_evaluation(model, inputs, batch); });
    const int64_t rows =
        options.val_batches ? *options.val_batches * loaded.nominal_batch * ranks.size() : INT64_MAX;
    const Scores scores = evaluate(*loaded.model, inputs, rows, loaded.batch, ranks);
    if (ranks.rank() == 0) std::cout << scores_json(scores) << '\n';
    check_output();
}

void sample(const Options& options, const Ranks& ranks) {
    const Inputs inputs(options, 0, ranks);
    const Prompter prompter(inputs, options);
    LoadedModel loaded(options, inputs, ranks, std::min(prompter.longest(), inputs.model.config.context),
                       [](Model& model, int64_t) { Prompter::rehearse(model); });
    const uint64_t seed = options.recipe.seed.value_or(std::random_device()());
    if (options.sample.chat && !options.sample.prompt)
        prompter.converse(*loaded.model, seed, std::cin, std::cout);
    else
        prompter.sample(*loaded.model, seed, std::cout);
    check_output();
}

void tokenize(const Options& options) {
    const TokenizeOptions shards{options.out, options.text_field, options.shard_tokens, options.val_tokens};
    std::cerr << write_shards(options.train, Tokenizer(options.tokenizer), shards) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
    const std::optional<Options> options = parse_options(argc, argv);
    if (options && options->dry_run) dry_run(*options);
    if (!options || options->dry_run) return 0;
    if (options->command != Command::tokenize && (options->device == "cpu" || cuda_device_count() == 0))
        restart_with_short_spins(argv);
    if (options->command == Command::train || options->command == Command::eval)
        return run_on_ranks(int(options->ranks), argv, [&](const Ranks& ranks) {
            options->command == Command::train ? train(*options, ranks) : eval(*options, ranks);
        });
    options->command == Command::sample ? sample(*options, Ranks()) : tokenize(*options);
    return 0;
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
