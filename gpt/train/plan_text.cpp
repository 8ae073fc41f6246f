#include "gpt/train/plan_text.h"

#include <format>
#include <nlohmann/json.hpp>

#include "gpt/words.h"

using nlohmann::json;

// These names are part of the checkpoint's format.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tiling, recompute, head_tile, mlp_tile, none_layers, mlp_layers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Plan, batch, tiling, bucket_size, offload, streamed_share, ring)

namespace {

// A plan that was the best for other ones would still work, but slowly.
json circumstances(const Hardware& hardware) {
    return {{"gpu", hardware.device.is_gpu}, {"fp8", hardware.fp8}, {"ranks", hardware.ranks}};
}

std::string recompute_words(const Tiling& tiling) {
    const int64_t spared = tiling.none_layers + tiling.mlp_layers;
    return concat(recompute_names[int(tiling.recompute)],
                  spared ? concat(", but ", tiling.none_layers ? "none" : "mlp", " in ", spared,
                                  spared == 1 ? " layer" : " layers")
                         : "");
}

std::string offload_words(const Plan& plan) {
    return !plan.offload                         ? "nothing"
           : plan.ring && plan.micro_batches > 1 ? "the optimizer, and the sum of micro-batches"
                                                 : "the optimizer";
}

}  // namespace

std::string saved_plan(const Plan& plan, const Hardware& hardware) {
    json saved = plan;
    saved["for"] = circumstances(hardware);
    return saved.dump();
}

std::optional<Plan> restore_plan(const std::string& saved, const Hardware& hardware) {
    const json fields = json::parse(saved, nullptr, false);
    if (!fields.is_object() || fields.value("for", json()) != circumstances(hardware)) return std::nullopt;
    return fields.get<Plan>();
}

std::string describe_plan(const TrainingPlan& plan, const Hardware& hardware) {
    return concat(plan.kept ? "each rank, as before: " : "each rank: ", plan.micro_batches, " x ", plan.batch,
                  " rows a step, recompute ", recompute_words(plan.tiling), ", in ",
                  amount(plan.bytes.on_device() + hardware.overhead()),
                  plan.offload ? concat(" and ", amount(plan.bytes.pinned + plan.bytes.host),
                                        " on the host, which keeps ", offload_words(plan))
                               : "",
                  "; the optimizer's state is ", counted(plan.bytes.state, "byte"));
}

std::string plan_table(const TrainingPlan& plan, const Job& job, const Hardware& hardware) {
    std::string table;
    const auto choice = [&](const char* name, const auto&... words) {
        table += std::format("{:15}{}\n", name, concat(words...));
    };
    const auto size = [&](const char* name, int64_t bytes, const std::string& remark = "") {
        choice(name, std::format("{:8.3f}", double(bytes) / (1 << 30)), remark.empty() ? "" : "   ", remark);
    };
    const bool gpu = hardware.device.is_gpu;
    const int64_t tokens = plan.batch * job.recipe.seq;
    choice("micro-batches", plan.micro_batches, " x ", plan.batch, " rows of ", job.recipe.seq, " tokens");
    choice("recompute", recompute_words(plan.tiling));
    choice("head tile", std::min(plan.tiling.head_tile, tokens), " rows");
    choice("MLP tile", std::min(plan.tiling.mlp_tile, tokens), " rows");
    choice("offload", offload_words(plan));
    if (gpu) {
        const double seconds = estimate_seconds(job, plan, {hardware.device, 0, hardware.ranks});
        choice("estimate", std::llround(double(job.recipe.step_tokens) / seconds / 100) * 100, " tokens/s",
               hardware.device.peak_flops > 0 ? "" : " on an H200");
    }

    const Footprint& bytes = plan.bytes;
    table += '\n';
    choice("each rank", std::format("{:>8}", "GiB"));
    size("weights", bytes.weights);
    size("gradients", bytes.gradients);
    size("optimizer", bytes.device - bytes.weights - bytes.gradients - bytes.activations);
    size("activations", bytes.activations);
    size("workspace", hardware.overhead() + bytes.page_tables,
         gpu ? "the CUDA context and the libraries" : "");
    size("total", bytes.on_device() + hardware.overhead(),
         hardware.device_room < Hardware::unlimited / 2 ? "of " + amount(hardware.device_room) : "");
    size("host", bytes.pinned + bytes.host, bytes.pinned ? amount(bytes.pinned) + " of it pinned" : "");
    size("saving", plan.saving_bytes,
         plan.saving_bytes                 ? "more on the first rank's host"
         : plan.saving == Saving::in_place ? "as training waits for the disk"
                                           : "without --out");
    return table;
}
