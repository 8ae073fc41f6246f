// One rank's model and optimizer, and the training step.
#pragma once

#include "gpt/train/optimizer.h"

// A rank's part of one step.
struct StepData {
    std::vector<Batch> micro_batches;
    int64_t targets = 0;  // counted over all ranks
};

struct StepResult {
    int64_t targets = 0;
    float loss = 0, grad_norm = 0;  // of the whole step, and the same on every rank

    bool finite() const { return std::isfinite(grad_norm); }
};

class Trainer : private StageOwner {
public:
    Trainer(Machine machine, Arenas& arenas, const Config& config, const Plan& plan);

    // Returns once the loss is known. The update is then under way, unless there are no targets or the
    // gradient is not finite.
    StepResult step(const StepData& data, const AdamWSettings& settings, float clip);

    // Waits for the last update.
    Model& updated_model();

    Optimizer& optimizer() { return optimizer_; }
    const Layout& layout() const { return layout_; }

private:
    void await_weights(int stage) override { optimizer_.await(stage); }
    Tensor open_gradients(int stage) override;
    void finish_gradients(int stage) override { gradients_.finish(stage); }
    Tensor loss_sum() const { return totals_.col_range(0, 1); }
    Tensor squared_norm() const { return totals_.col_range(1, 1); }

    Machine machine_;
    Layout layout_;
    Tensor totals_;  // FP32 [1, 2], side by side so that one collective sums both
    Allocation pinned_loss_;
    Model model_;
    Gradients gradients_;
    Optimizer optimizer_;
};
