#include "gpt/train/trainer.h"

Trainer::Trainer(Machine machine, Arenas& arenas, const Config& config, const Plan& plan)
    : machine_(machine),
      layout_(arenas, config, plan, machine.collectives.rank(), machine.collectives.size()),
      totals_(arenas.device.take(Type::f32, 1, 2)),
      report_(machine.device.allocate(sizeof(Report), Memory::pinned)),
      model_(machine.device, arenas.device, config, layout_.weights, plan.context, plan.tiling),
      gradients_(machine, layout_, plan, squared_norm()),
      optimizer_(machine, arenas.device, layout_, gradients_, model_.table()) {
    report() = {};
    if (plan.fp8)
        scales_ = Scales(model_.device(), config, machine.collectives.rank(), machine.collectives.size())
                      .without(plan.bf16_sublayers);
}

StepResult Trainer::step(const StepData& data, const UpdateSettings& settings, float clip) {
    if (!data.targets) return {};
    if (scales_ && !calibrated_) calibrate(data);
    for (int redone = 0;; ++redone) {
        backward(data.micro_batches, data.targets);
        const float grad_norm = optimizer_.step(settings, clip, squared_norm());
        if (scales_ && !std::isfinite(grad_norm)) optimizer_.rewrite_weights();
        if (!report().misfit || redone + 1 == Scales::most_attempts)
            return {data.targets, report().loss_sum / float(data.targets), grad_norm, redone,
                    bool(report().misfit)};
    }
}

// Queues everything up to the gradient's norm, the next scales and the report. In FP8 it uses up the weights,
// so an update or `rewrite_weights` must follow.
void Trainer::backward(std::span<const Batch> micro_batches, int64_t targets) {
    Backend& device = machine_.device;
    const Arena::Scope scope(model_.device().arena);
    RoundedWeights rounded = model_.take_rounded_weights(scales_);
    device.run(Zero{totals_});
    for (const Batch& batch : micro_batches) {
        gradients_.begin_pass(&batch == &micro_batches.front(), &batch == &micro_batches.back());
        model_.train(batch, 1.0f / float(targets), loss_sum(), *this, scales_, &rounded);
    }
    gradients_.measure();

    if (!layout_.one_stream) {
        machine_.order(Stream::compute, Stream::collective);
        machine_.collectives.all_reduce(totals_);
        if (scales_) machine_.collectives.all_gather(scales_.table());
        machine_.order(Stream::collective, Stream::compute);
    }
    device.copy({&report().loss_sum, Type::f32, 1, 1}, loss_sum());
    if (!scales_) return;
    const Rescale rescale = scales_.rescale(squared_norm());
    device.run(rescale);
    device.copy({&report().misfit, Type::i32, 1, 1}, rescale.misfit);
}

// Redoing the step would find the first scales too, but one micro-batch costs less.
void Trainer::calibrate(const StepData& data) {
    for (int attempt = 0; attempt < Scales::most_attempts && !calibrated_; ++attempt) {
        backward(std::span(data.micro_batches).first(1), data.targets);
        optimizer_.rewrite_weights();
        calibrated_ = !report().misfit;
    }
    calibrated_ = true;
}

std::optional<Fp8State> Trainer::fp8_state() const {
    return scales_ ? std::optional(scales_.state(machine_.device)) : std::nullopt;
}

void Trainer::load_fp8_peaks(const std::vector<float>& peaks) {
    calibrated_ = scales_ && std::ssize(peaks) == scales_.count() && std::ranges::max(peaks) > 0;
    if (calibrated_) scales_.load(machine_.device, peaks);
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
