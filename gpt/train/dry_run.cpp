#include "gpt/train/dry_run.h"

#include <map>

#include "gpt/train/simulation.h"
#include "gpt/train/trainer.h"

namespace {

struct DryRun {
    Simulation simulation;
    Arenas arenas;
    Trainer trainer;
    Dataset data;

    DryRun(const Job& job, const Plan& plan, const SimulatedRank& rank)
        : simulation(rank),
          trainer(simulation.machine(), arenas, job.config(), plan),
          data(Dataset::stand_in(job.recipe.seq)) {}

    // The seconds for micro-batches of these numbers of rows.
    double step(std::initializer_list<int64_t> sizes) {
        StepData step{.targets = 1};
        for (const int64_t rows : sizes) step.micro_batches.push_back(data.batch(std::vector<int64_t>(rows)));
        const double start = simulation.seconds();
        trainer.step(step, {}, 0);
        return simulation.seconds() - start;
    }
};

int64_t gradient_bytes(const Layout& layout) {
    std::map<int, int64_t> by_place;
    for (int stage = 0; stage < layout.stages(); ++stage)
        by_place[layout.place[stage]] =
            std::max(by_place[layout.place[stage]], layout.gradients[stage].bytes());
    int64_t bytes = 0;
    for (const auto& [place, size] : by_place) bytes += size;
    return bytes;
}

}  // namespace

Footprint measure_memory(const Job& job, const Plan& plan, const SimulatedRank& rank) {
    check_batch(plan.batch, job.recipe.seq);
    DryRun run(job, plan, rank);
    run.step({plan.batch});
    job.rehearse_pauses(run.trainer.updated_model(), plan.batch);
    const Layout& layout = run.trainer.layout();
    const Arenas& arenas = run.arenas;
    return {.device = arenas.device.peak(),
            .pinned = arenas.pinned.peak(),
            .host = arenas.host.peak(),
            .state = layout.state_bytes(),
            .weights = layout.weights.bytes(),
            .gradients = gradient_bytes(layout),
            .activations = arenas.device.peak() - arenas.device.used(),
            .page_tables = rank.device.is_gpu ? arenas.pinned.peak() / 4096 * 8 : 0};
}

// Each micro-batch after the first costs what a second of its size does.
double estimate_seconds(const Job& job, const Plan& plan, const SimulatedRank& rank) {
    DryRun run(job, plan, rank);
    run.step({plan.batch});  // the first step has no update to wait for
    const double first = run.step({plan.batch});
    const auto further = [&](int64_t count, int64_t rows) {
        return count ? double(count) * (run.step({plan.batch, rows}) - first) : 0;
    };
    const int64_t one_row_short = plan.micro_batches * plan.batch - job.rank_rows(rank.ranks);
    return first + further(plan.micro_batches - 1 - one_row_short, plan.batch) +
           further(one_row_short, plan.batch - 1);
}

void check_batch(int64_t batch, int64_t seq) {
    constexpr int64_t most = 1 << 24;
    require(batch * seq <= most, "a micro-batch may have ", most, " tokens, not ", batch * seq,
            ": lower --batch");
}
