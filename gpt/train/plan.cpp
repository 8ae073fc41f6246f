#include "gpt/train/plan.h"

#include <iomanip>

#include "gpt/model/idle_backend.h"
#include "gpt/train/trainer.h"

namespace {

constexpr double gib = 1 << 30;

std::string amount(int64_t bytes) {
    if (bytes < 1 << 30) return concat(ceil_div(bytes, 1 << 20), " MiB");
    return concat(std::fixed, std::setprecision(2), double(bytes) / gib, " GiB");
}

// Larger micro-batches are no faster.
int64_t default_batch(const DeviceInfo& device, int64_t seq) {
    return std::max<int64_t>(1, (device.is_gpu ? 65536 : 2048) / seq);
}

// A dry run builds a real batch, so it too has its limits.
void check_batch(int64_t batch, int64_t seq) {
    constexpr int64_t most = 1 << 24;
    require(batch * seq <= most, "a micro-batch may have ", most, " tokens, not ", batch * seq,
            ": lower --batch");
}

Tiling tiling_of(const PlanFlags& flags) {
    const Recompute mode = flags.recompute == "none"    ? Recompute::none
                           : flags.recompute == "block" ? Recompute::block
                                                        : Recompute::mlp;
    return {mode, flags.head_tile, flags.mlp_tile};
}

// Libraries take some of a card's memory as they go: kernels are loaded on first use.
int64_t usable_bytes(const DeviceInfo& device) { return device.free_bytes - (device.is_gpu ? 512 << 20 : 0); }

class IdleCollectives : public Collectives {
public:
    explicit IdleCollectives(int size) : size_(size) {}
    int rank() const override { return 0; }
    int size() const override { return size_; }
    void reduce_scatter(Tensor) override {}
    void all_gather(Tensor) override {}
    void all_reduce(Tensor) override {}

private:
    int size_;
};

struct Planner {
    const Inputs& inputs;
    const Recipe& recipe;
    const Rehearsal& between_steps;
    DeviceInfo device;
    Type type;
    bool fp8;
    int ranks;
    int64_t device_room, host_room;  // for each rank

    Footprint measure(const Plan& plan) const {
        check_batch(plan.batch, recipe.seq);
        IdleBackend idle(device);
        IdleCollectives collectives(ranks);
        Arenas arenas;
        Trainer trainer({idle, idle, collectives}, arenas, inputs.model.config, plan);
        trainer.step({{inputs.train->batch(std::vector(plan.batch, no_row))}, 1}, {}, 0);
        between_steps(trainer.updated_model(), plan.batch);
        return {arenas.device.peak(), arenas.pinned.peak(), arenas.host.peak(),
                trainer.layout().state_bytes()};
    }

    int64_t host_bytes(const Footprint& bytes) const {
        return bytes.pinned + bytes.host + (device.is_gpu ? 0 : bytes.device);
    }
    bool fits(const TrainingPlan& plan) const {
        return plan.bytes.device <= device_room && host_bytes(plan.bytes) <= host_room;
    }

    TrainingPlan with_batch(const PlanFlags& flags, int64_t batch) const {
        const int64_t rows = ceil_div(recipe.step_rows(), ranks), micro_batches = ceil_div(rows, batch);
        Plan plan{type,
                  ceil_div(rows, micro_batches),
                  micro_batches,
                  std::max(recipe.seq, inputs.hellaswag_length()),
                  tiling_of(flags),
                  std::max<int64_t>(1, std::llround(flags.bucket_mib * (1 << 18))),
                  flags.offload,
                  flags.offload_share};
        plan.fp8 = fp8;
        // A single micro-batch has no sum to keep, so the ring costs it nothing.
        if (!flags.offload || flags.sum_on == "device" || (flags.sum_on.empty() && micro_batches > 1)) {
            const TrainingPlan whole{plan, measure(plan)};
            if (fits(whole) || !flags.offload || flags.sum_on == "device") return whole;
        }
        // Backward writes one block while the last goes down, and the sum for the next may be coming up.
        plan.ring = micro_batches > 1 ? 3 : 2;
        return {plan, measure(plan)};
    }

    TrainingPlan best(const PlanFlags& flags) const {
        TrainingPlan plan = with_batch(flags, flags.batch.value_or(default_batch(device, recipe.seq)));
        while (!flags.batch && !fits(plan) && plan.batch > 1) plan = with_batch(flags, plan.batch / 2);
        return plan;
    }

    // Gives up speed a little at a time.
    std::string remedy(const PlanFlags& given) const {
        PlanFlags flags = given;
        flags.batch.reset(), flags.sum_on.clear(), flags.head_tile = flags.mlp_tile = 0;
        for (const bool offload : {given.offload, true})
            for (const std::string& recompute : {given.recompute, std::string("block")}) {
                flags.offload = offload, flags.recompute = recompute;
                const TrainingPlan plan = best(flags);
                if (fits(plan))
                    return concat("it fits with --batch ", plan.batch, " --step-tokens ", recipe.step_tokens,
                                  " --recompute ", recompute, offload ? " --offload" : "");
            }
        return "not even --batch 1 --recompute block --offload fits, so use a shorter --seq or a smaller "
               "model";
    }
};

// Every rank must make the same plan.
int64_t least_over_ranks(int64_t mine, const Ranks& ranks) {
    for (const std::string& other : ranks.exchange(std::to_string(mine)))
        mine = std::min<int64_t>(mine, std::stoll(other));
    return mine;
}

}  // namespace

TrainingPlan plan_training(const Options& options, const Inputs& inputs, const Recipe& recipe,
                           Machine machine, Type type, const Ranks& ranks, const Rehearsal& between_steps) {
    // The first rank holds a copy of the state while it writes a checkpoint, or of the weights to export
    // them.
    const size_t copies = options.out.empty() ? 0 : options.checkpoint_every == 0 ? 1 : state_names.size();
    const int64_t saving = int64_t(copies * sizeof(float)) * ParameterTable(inputs.model.config).size();
    const int64_t host_room =
        (machine.host.info().free_bytes - (ranks.rank() ? 0 : saving)) / ranks.local_size();

    const DeviceInfo device = machine.device.info();
    const Planner planner{inputs,
                          recipe,
                          between_steps,
                          device,
                          type,
                          options.precision == "fp8",
                          ranks.size(),
                          least_over_ranks(usable_bytes(device), ranks),
                          least_over_ranks(host_room, ranks)};
    const TrainingPlan plan = planner.best(options.plan);
    if (planner.fits(plan)) return plan;
    const bool card = device.is_gpu && plan.bytes.device > planner.device_room;
    require(card || planner.host_bytes(plan.bytes) > 0, "saving this model takes ", amount(saving),
            " of host memory, which is more than is free: --checkpoint-every 0 takes a third of that");
    fail("this run needs ", amount(card ? plan.bytes.device : planner.host_bytes(plan.bytes)), " of ",
         card ? "GPU" : "host", " memory and has room for ",
         amount(std::max<int64_t>(0, card ? planner.device_room : planner.host_room)),
         !card && saving ? concat(" beside the ", amount(saving), " that saving takes") : "", ": ",
         planner.remedy(options.plan));
}

Arenas TrainingPlan::allocate(Machine machine) const {
    return {Arena(machine.device, bytes.device),
            bytes.pinned ? Arena(machine.device, bytes.pinned, Memory::pinned) : Arena(),
            bytes.host ? Arena(machine.host, bytes.host) : Arena()};
}

double TrainingPlan::device_gib(const DeviceInfo& device) const {
    return double(bytes.device + device.workspace_bytes) / gib;
}

std::string TrainingPlan::describe(const DeviceInfo& device) const {
    return concat(micro_batches, " x ", batch, " rows a step in ",
                  amount(bytes.device + device.workspace_bytes),
                  offload ? concat(" and ", amount(bytes.pinned + bytes.host), " on the host") : "",
                  ring && micro_batches > 1 ? ", which keeps the sum of micro-batches" : "",
                  "; the optimizer's state is ", bytes.state, " bytes of that");
}

LoadedModel::LoadedModel(const Options& options, const Inputs& inputs, const OpenDevice& device,
                         int64_t context, const Rehearsal& rehearse) {
    const Config& config = inputs.model.config;
    const DeviceInfo info = device.backend->info();
    const int64_t size = ParameterTable(config).size();
    const auto measure = [&] {
        IdleBackend idle(info);
        Arena counting;
        Model model(idle, counting, config, counting.take(device.type, 1, size), context,
                    tiling_of(options.plan));
        rehearse(model, batch);
        return counting.peak();
    };

    batch = options.plan.batch.value_or(default_batch(info, inputs.seq));
    check_batch(batch, inputs.seq);
    int64_t bytes = measure();
    for (; bytes > usable_bytes(info) && !options.plan.batch && batch > 1; bytes = measure()) batch /= 2;
    require(bytes <= usable_bytes(info), "the model needs ", amount(bytes), " and ", info.name,
            " has room for ", amount(usable_bytes(info)), ": ",
            batch > 1 ? "lower --batch" : "use shorter text, or another --device");

    arena = Arena(*device.backend, bytes);
    const Tensor weights = arena.take(device.type, 1, size);
    upload_values(*device.backend, inputs.model.weights, weights);
    model.emplace(*device.backend, arena, config, weights, context, tiling_of(options.plan));
}
