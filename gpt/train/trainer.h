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
    int redone = 0;                 // times, because it did not fit its FP8 scales
    bool misfit = false;            // and it still does not

    bool finite() const { return std::isfinite(grad_norm); }
};

class Trainer : private StageOwner {
public:
    Trainer(Machine machine, Arenas& arenas, const Config& config, const Plan& plan);

    // Returns once the loss is known. The update is then under way, unless there are no targets or the
    // gradient is not finite.
    StepResult step(const StepData& data, const UpdateSettings& settings, float clip);

    // Waits for the last update.
    Model& updated_model();

    // For a checkpoint, in FP8. Unless peaks are loaded, the first step calibrates its scales.
    std::optional<Fp8State> fp8_state() const;
    void load_fp8_peaks(const std::vector<float>& peaks);

    Optimizer& optimizer() { return optimizer_; }
    const Layout& layout() const { return layout_; }

private:
    // What the host learns of an attempt at a step, in pinned memory.
    struct Report {
        float loss_sum;
        int32_t misfit;
    };

    void backward(std::span<const Batch> micro_batches, int64_t targets);
    void calibrate(const StepData& data);
    Report& report() const { return *reinterpret_cast<Report*>(report_.get()); }

    void await_weights(int stage) override { optimizer_.await(stage); }
    Tensor open_gradients(int stage) override;
    void finish_gradients(int stage) override { gradients_.finish(stage); }
    Tensor loss_sum() const { return totals_.col_range(0, 1); }
    Tensor squared_norm() const { return totals_.col_range(1, 1); }

    Machine machine_;
    Layout layout_;
    Tensor totals_;  // FP32 [1, 2], side by side so that one collective sums both
    Allocation report_;
    Scales scales_;
    bool calibrated_ = false;
    Model model_;
    Gradients gradients_;
    Optimizer optimizer_;
};
