#include "gpt/train/plan.h"

#include <malloc.h>

#include <bit>
#include <limits>

#include "gpt/train/plan_text.h"
#include "gpt/words.h"

namespace {

constexpr double never = std::numeric_limits<double>::infinity();

// Where the optimizer's state and the sum of micro-batches live.
enum class Placement : uint8_t { device, state_on_host, both_on_host };

struct Candidate : TrainingPlan {
    double seconds = never;  // of a step, if it fits

    bool fits() const { return seconds < never; }
    void improve(const Candidate& other) {
        if (std::pair(other.seconds, other.bytes.device) < std::pair(seconds, bytes.device)) *this = other;
    }
};

int64_t even_batch(int64_t rows, int64_t most) { return ceil_div(rows, ceil_div(rows, most)); }

// The first rank holds a copy of the state while it writes a checkpoint, or of the weights to export them.
int64_t saving_bytes(const Options& options, const Config& config) {
    const size_t copies = options.out.empty() ? 0 : options.checkpoint_every == 0 ? 1 : state_names.size();
    return int64_t(copies * sizeof(float)) * ParameterTable(config).size();
}

// For all the ranks of one machine.
int64_t host_bytes(const TrainingPlan& plan, const Hardware& hardware) {
    const Footprint& each = plan.bytes;
    return (each.pinned + each.host + (hardware.device.is_gpu ? 0 : each.device)) * hardware.local_ranks +
           plan.saving_bytes;
}

std::string less_saving(const Options& options) {
    if (options.out.empty() || options.checkpoint_every == 0) return "";
    return ", or pass --checkpoint-every 0, which holds only the weights to save them";
}

class Planner {
public:
    Planner(const Options& options, PlanFlags flags, const Job& job, const Hardware& hardware)
        : flags_(std::move(flags)),
          job_(job),
          hardware_(hardware),
          rank_{hardware.device, 0, hardware.ranks},
          layers_(job.config().layers),
          rows_(job.rank_rows(hardware.ranks)),
          saving_bytes_(saving_bytes(options, job.config())) {}

    bool fits_device(const TrainingPlan& plan) const {
        return plan.bytes.on_device() <= hardware_.arena_room();
    }
    bool fits(const TrainingPlan& plan) const {
        return fits_device(plan) && host_bytes(plan, hardware_) <= hardware_.host_total;
    }

    // The choices of an earlier run, unless a flag now says otherwise or they no longer fit.
    std::optional<TrainingPlan> repeated(const Plan& earlier) const {
        const Tiling& tiling = earlier.tiling;
        const Placement placement = !earlier.offload ? Placement::device
                                    : earlier.ring   ? Placement::both_on_host
                                                     : Placement::state_on_host;
        Plan now = usual(placement);
        const auto agrees = [](const auto& flag, bool same) { return !flag || same; };
        if (!std::ranges::contains(placements(), placement) ||
            !agrees(flags_.batch, now.batch == earlier.batch) ||
            !agrees(flags_.recompute,
                    now.tiling.recompute == tiling.recompute && !tiling.none_layers && !tiling.mlp_layers) ||
            !agrees(flags_.head_tile, now.tiling.head_tile == tiling.head_tile) ||
            !agrees(flags_.mlp_tile, now.tiling.mlp_tile == tiling.mlp_tile) ||
            !agrees(flags_.bucket_mib, now.bucket_size == earlier.bucket_size) ||
            !agrees(flags_.offload_share, now.streamed_share == earlier.streamed_share))
            return std::nullopt;
        now.tiling = tiling, now.bucket_size = earlier.bucket_size,
        now.streamed_share = earlier.streamed_share;
        TrainingPlan plan = measured(with_batch(now, std::max<int64_t>(1, earlier.batch)));
        plan.kept = true;
        return fits(plan) ? std::optional(plan) : std::nullopt;
    }

    // Lean, and within a tenth of the fastest.
    TrainingPlan by_default() const {
        // A single micro-batch has no sum to keep, so the ring costs it nothing.
        const bool ring = flags_.offload && usual(Placement::device).micro_batches == 1;
        return measured(usual(ring ? placements().back() : placements().front()));
    }

    // The fastest plan that fits, or else the leanest.
    Candidate fastest() const {
        std::optional<Candidate> best;
        for (const Placement placement : placements()) {
            const Candidate next = fastest(placement, best ? best->seconds : never);
            best ? best->improve(next) : void(best = next);
        }
        return *best;
    }

private:
    TrainingPlan measured(const Plan& plan) const {
        TrainingPlan sized{plan, measure_memory(job_, plan, rank_), saving_bytes_};
        if (plan.offload && hardware_.ranks == 1 &&
            host_bytes(sized, hardware_) > hardware_.host_total / 4 * 3)
            sized.saving = Saving::in_place, sized.saving_bytes = 0;
        return sized;
    }

    // Offload slows a run's start, and leans on a host whose speed is a guess, so it must win clearly.
    double seconds(const Plan& plan) const {
        return estimate_seconds(job_, plan, rank_) * (plan.offload ? 1.02 : 1);
    }

    std::vector<Placement> placements() const {
        std::vector<Placement> open;
        if (!flags_.offload) open.push_back(Placement::device);
        if (!flags_.offload && (flags_.no_offload || !hardware_.device.is_gpu)) return open;
        if (flags_.sum_on != "host") open.push_back(Placement::state_on_host);
        if (flags_.sum_on != "device") open.push_back(Placement::both_on_host);
        return open;
    }

    // From the largest down, in four steps to each halving.
    std::vector<int64_t> batches() const {
        int64_t most = even_batch(rows_, flags_.batch.value_or(hardware_.usual_batch(job_.recipe.seq)));
        std::vector sizes{most};
        while (most > 1 && !flags_.batch) {
            const auto stride = std::max<int64_t>(1, int64_t(std::bit_floor(uint64_t(most - 1))) / 4);
            most = (most - 1) / stride * stride;
            if (even_batch(rows_, most) < sizes.back()) sizes.push_back(even_batch(rows_, most));
        }
        return sizes;
    }

    // From the largest down.
    static std::vector<int64_t> tiles(std::optional<int64_t> flag, int64_t usual) {
        if (flag) return {*flag};
        return {4 * usual, 2 * usual, usual, round_up(usual / 2, 128), round_up(usual / 4, 128)};
    }

    // Layers give up recomputing one at a time: first each its attention, which saves the most time for a
    // byte, and then each its MLP.
    int64_t most_relief() const { return flags_.recompute ? 0 : 2 * layers_; }
    Plan with_relief(Plan plan, int64_t relief) const {
        if (flags_.recompute) return plan;
        const int64_t rounds = relief / layers_, further = relief % layers_;
        plan.tiling.recompute = std::array{Recompute::block, Recompute::mlp, Recompute::none}[rounds];
        plan.tiling.mlp_layers = rounds == 0 ? further : 0;
        plan.tiling.none_layers = rounds == 1 ? further : 0;
        return plan;
    }

    Plan with_batch(Plan plan, int64_t most) const {
        plan.batch = even_batch(rows_, most);
        plan.micro_batches = ceil_div(rows_, most);
        // Backward writes one block while the last goes down, and the sum for the next may be coming up.
        if (plan.ring) plan.ring = plan.micro_batches > 1 ? 3 : 2;
        return plan;
    }

    // The flags, and where there are none, the defaults.
    Plan usual(Placement placement) const {
        const Config& config = job_.config();
        const int64_t batch = batches().front();
        const Type wide = hardware_.fp8 ? Type::e4m3 : Type::bf16;
        const auto mode = Recompute(std::ranges::find(recompute_names, flags_.recompute.value_or("mlp")) -
                                    recompute_names.begin());
        const int64_t spare = spare_bytes(config, batch * job_.recipe.seq, mode);
        const Tiling tiling{
            mode,
            flags_.head_tile.value_or(
                default_head_tile(hardware_.device, config.padded_vocab(), spare, wide)),
            flags_.mlp_tile.value_or(default_mlp_tile(hardware_.device, config.hidden, wide))};
        return with_batch(
            {.type = hardware_.type,
             .context = std::max(job_.recipe.seq, job_.inputs.hellaswag_length()),
             .tiling = tiling,
             .bucket_size = std::max<int64_t>(1, std::llround(flags_.bucket_mib.value_or(16) * (1 << 18))),
             .offload = placement != Placement::device,
             .streamed_share = flags_.offload_share.value_or(0.35),
             .ring = placement == Placement::both_on_host,
             .fp8 = hardware_.fp8,
             .muon = job_.recipe.muon(),
             .bf16_sublayers = job_.bf16_sublayers},
            batch);
    }

    // The same batch and tiles, recomputing as little as fits. Memory grows almost in a straight line, so
    // each guess is aimed along the line through the last two.
    Candidate relieved(const Plan& plan) const {
        TrainingPlan best = measured(with_relief(plan, 0));
        if (!fits(best)) return {best};
        int64_t enough = 0, too_much = most_relief() + 1, last = 0, last_bytes = best.bytes.device;
        for (int64_t guess = layers_; enough + 1 < too_much;) {
            const int64_t relief = std::clamp(guess, enough + 1, too_much - 1);
            const TrainingPlan next = measured(with_relief(plan, relief));
            if (fits(next)) best = next;
            (fits(next) ? enough : too_much) = relief;
            const int64_t slope = std::max<int64_t>(1, (next.bytes.device - last_bytes) / (relief - last));
            guess = relief + (hardware_.arena_room() - next.bytes.on_device()) / slope;
            last = relief, last_bytes = next.bytes.device;
        }
        return {best, seconds(best)};
    }

    // Improves one choice at a time.
    Candidate fastest(Placement placement, double seconds_to_beat) const {
        const Plan start = usual(placement);
        const std::vector<int64_t> head_tiles = tiles(flags_.head_tile, start.tiling.head_tile),
                                   mlp_tiles = tiles(flags_.mlp_tile, start.tiling.mlp_tile);
        Plan leanest = with_batch(start, batches().back()), richest = start;
        leanest.tiling.head_tile = head_tiles.back(), leanest.tiling.mlp_tile = mlp_tiles.back();
        richest.tiling.head_tile = head_tiles.front(), richest.tiling.mlp_tile = mlp_tiles.front();
        Candidate best = relieved(leanest);
        if (!best.fits() || seconds(with_relief(richest, most_relief())) > seconds_to_beat) return best;

        const auto vary_batch = [&](const Plan& plan, int64_t most) {
            for (const int64_t batch : batches()) {
                if (batch > most) continue;
                const Candidate next = relieved(with_batch(plan, batch));
                best.improve(next);
                if (next.fits() && next.seconds > 1.04 * best.seconds)
                    break;  // smaller ones are slower still
            }
        };
        const auto vary_tile = [&](int64_t Tiling::* tile, const std::vector<int64_t>& sizes) {
            Plan plan = best;
            const int64_t tokens = plan.batch * job_.recipe.seq, tried = std::min(plan.tiling.*tile, tokens);
            for (const int64_t size : sizes) {
                plan.tiling.*tile = size;
                if (size != tried && size < 2 * tokens) best.improve(relieved(plan));
            }
        };
        vary_batch(start, rows_);
        vary_tile(&Tiling::head_tile, head_tiles);
        vary_tile(&Tiling::mlp_tile, mlp_tiles);
        vary_batch(Plan(best), 2 * best.batch);
        return best;
    }

    PlanFlags flags_;
    const Job& job_;
    const Hardware& hardware_;
    SimulatedRank rank_;
    int64_t layers_, rows_, saving_bytes_;
};

// Flags that fit, found by leaving everything to the planner.
std::string remedy(const Options& options, const Job& job, const Hardware& hardware) {
    const std::optional<double> memory = options.plan.memory;
    const Planner planner(options, {.memory = memory}, job, hardware);
    const Candidate plan = planner.fastest();
    if (plan.fits())
        return concat("it fits with --batch ", plan.batch, " --step-tokens ", job.recipe.step_tokens,
                      " --recompute ", recompute_names[int(plan.tiling.recompute)],
                      plan.offload ? " --offload" : "", " in place of your choices");
    if (planner.fits_device(plan)) return "use more machines or a smaller model" + less_saving(options);
    const int64_t least = plan.bytes.on_device() + hardware.overhead();
    return concat(
        memory && least < hardware.device.total_bytes
            ? concat("pass --memory ", std::ceil(100 * double(least) / (1 << 30)) / 100, " or more, or ")
            : "",
        "use a shorter --seq or a smaller model");
}

}  // namespace

TrainingPlan plan_training(const Options& options, const Job& job, const Hardware& hardware,
                           const std::optional<Checkpoint>& resumed) {
    // Each of some hundred dry runs makes its batches anew, and fresh pages for them would take most of the
    // time.
    mallopt(M_MMAP_THRESHOLD, 32 << 20), mallopt(M_TRIM_THRESHOLD, 64 << 20);
    const Planner planner(options, options.plan, job, hardware);
    if (const std::optional<Plan> earlier = restore_plan(resumed ? resumed->run.plan : "", hardware))
        if (const std::optional<TrainingPlan> plan = planner.repeated(*earlier)) return *plan;
    if (!options.plan.memory)
        if (TrainingPlan plan = planner.by_default(); planner.fits(plan)) return plan;
    Candidate plan = planner.fastest();
    if (plan.fits()) return plan;

    const bool device = !planner.fits_device(plan);
    fail("this run needs ",
         amount(device ? plan.bytes.on_device() + hardware.overhead() : host_bytes(plan, hardware)), " of ",
         device && hardware.device.is_gpu ? "GPU" : "host", " memory and has room for ",
         amount(device ? hardware.device_room : hardware.host_total), ": ", remedy(options, job, hardware));
}

Arenas allocate_arenas(const TrainingPlan& plan, const Job& job, const Hardware& hardware, Machine machine,
                       const Ranks& ranks) {
    const int64_t needed = host_bytes(plan, hardware), free = machine.host.info().free_bytes;
    hardware.check_free(machine.device, plan.bytes.on_device(), ranks);
    require(needed <= free, "the plan takes ", amount(needed), " of host memory, ", amount(plan.saving_bytes),
            " of it for saving, but other programs leave ", amount(free), ": stop them",
            plan.offload ? ", or pass --no-offload" : "");

    const Footprint bytes = measure_memory(job, plan, {hardware.device, ranks.rank(), ranks.size()});
    return {Arena(machine.device, bytes.device),
            bytes.pinned ? Arena(machine.device, bytes.pinned, Memory::pinned) : Arena(),
            bytes.host ? Arena(machine.host, bytes.host) : Arena()};
}

int64_t nominal_batch(const Options& options, const Job& job, const Hardware& hardware) {
    return options.plan.batch.value_or(
        even_batch(job.rank_rows(hardware.ranks), hardware.usual_batch(job.recipe.seq)));
}
