#include "gpt/train/loaded_model.h"

#include "gpt/model/idle_backend.h"
#include "gpt/train/dry_run.h"
#include "gpt/words.h"

LoadedModel::LoadedModel(const Options& options, const Inputs& inputs, const Ranks& ranks, int64_t context,
                         const Rehearsal& rehearse)
    : device(open_device(options, ranks)) {
    const Hardware hardware(options, device->info(), ranks);
    say(ranks, hardware.describe());
    const Config& config = inputs.model.config;
    const int64_t size = ParameterTable(config).size(), room = hardware.arena_room();
    const Tiling tiling{.head_tile = options.plan.head_tile.value_or(0),
                        .mlp_tile = options.plan.mlp_tile.value_or(0)};
    const auto measure = [&] {
        IdleBackend idle(hardware.device);
        Arena counting;
        Model model(idle, counting, config, counting.take(hardware.type, 1, size), context, tiling);
        rehearse(model, batch);
        return counting.peak();
    };

    batch = nominal_batch = options.plan.batch.value_or(hardware.usual_batch(inputs.seq));
    check_batch(batch, inputs.seq);
    int64_t bytes = measure();
    for (; bytes > room && !options.plan.batch && batch > 1; bytes = measure()) batch /= 2;
    require(bytes <= room, "the model needs ", amount(bytes + hardware.overhead()), " and ",
            hardware.device.name, " has room for ", amount(hardware.device_room), ": ",
            batch > 1 ? "lower --batch" : "use shorter text, or another --device");
    hardware.check_free(*device, bytes, ranks);

    arena = Arena(*device, bytes);
    const Tensor weights = arena.take(hardware.type, 1, size);
    upload_values(*device, inputs.model.weights, weights);
    model.emplace(replaying, arena, config, weights, context, tiling);
}
