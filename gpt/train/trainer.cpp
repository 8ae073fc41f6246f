#include "gpt/train/trainer.h"

Trainer::Trainer(Machine machine, Arenas& arenas, const Config& config, const Plan& plan)
    : machine_(machine),
      layout_(arenas, config, plan, machine.collectives.rank(), machine.collectives.size()),
      totals_(arenas.device.take(Type::f32, 1, 2)),
      pinned_loss_(machine.device.allocate(sizeof(float), Memory::pinned)),
      model_(machine.device, arenas.device, config, layout_.weights, plan.context, plan.tiling),
      gradients_(machine, layout_, plan, squared_norm()),
      optimizer_(machine, arenas.device, layout_, gradients_, model_.table()) {}

StepResult Trainer::step(const StepData& data, const AdamWSettings& settings, float clip) {
    if (!data.targets) return {};
    Backend& device = machine_.device;
    device.run(Zero{totals_});
    for (const Batch& batch : data.micro_batches) {
        gradients_.begin_pass(&batch == &data.micro_batches.front(), &batch == &data.micro_batches.back());
        model_.train(batch, 1.0f / float(data.targets), loss_sum(), *this);
    }
    gradients_.measure();

    machine_.order(Stream::compute, Stream::collective);
    machine_.collectives.all_reduce(totals_);
    machine_.order(Stream::collective, Stream::compute);

    const Tensor loss{pinned_loss_.get(), Type::f32, 1, 1};
    device.copy(loss, loss_sum());
    const float grad_norm = optimizer_.step(settings, clip, squared_norm());
    return {data.targets, *loss.as<float>() / float(data.targets), grad_norm};
}

Tensor Trainer::open_gradients(int stage) {
    optimizer_.await(0);  // until its update is done, the last step's gradients are still in use
    return gradients_.open(stage);
}

Model& Trainer::updated_model() {
    optimizer_.await(0);
    machine_.device.finish_all();
    return model_;
}
