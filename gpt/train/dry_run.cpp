#include "gpt/train/dry_run.h"

#include <map>

#include "gpt/train/simulation.h"
#include "gpt/train/trainer.h"

namespace {

struct DryRun {
    Simulation simulation;
    Arenas arenas;
    Trainer trainer;
    Batch batch;

    DryRun(const Job& job, const Plan& plan, const SimulatedRank& rank)
        : simulation(rank),
          trainer(simulation.machine(), arenas, job.config(), plan),
          batch(Dataset::stand_in(job.recipe.seq).batch(std::vector<int64_t>(plan.batch))) {}

    double step(int64_t micro_batches) {
        const double start = simulation.seconds();
        trainer.step({std::vector(micro_batches, batch), 1}, {}, 0);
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
    run.step(1);
    job.rehearse_pauses(run.trainer.updated_model(), plan.batch);
    const Layout& layout = run.trainer.layout();
    const Arenas& arenas = run.arenas;
    return {.device = arenas.device.peak(),
            .pinned = arenas.pinned.peak(),
            .host = arenas.host.peak(),
            .state = layout.state_bytes(),
            .weights = layout.weights.bytes(),
            .gradients = gradient_bytes(layout),
            .activations = arenas.device.peak() - arenas.device.used()};
}

// Each micro-batch after the first costs what the second does. The first step has no update to wait for.
double estimate_seconds(const Job& job, const Plan& plan, const SimulatedRank& rank) {
    DryRun run(job, plan, rank);
    run.step(1);
    const double one = run.step(1);
    if (plan.micro_batches == 1) return one;
    return one + (run.step(2) - one) * (double(job.rank_rows(rank.ranks)) / double(plan.batch) - 1);
}

void check_batch(int64_t batch, int64_t seq) {
    constexpr int64_t most = 1 << 24;
    require(batch * seq <= most, "a micro-batch may have ", most, " tokens, not ", batch * seq,
            ": lower --batch");
}
