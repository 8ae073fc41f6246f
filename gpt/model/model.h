// Passes over the whole model. They queue their work on the compute stream and do not wait for it.
//
// A pass takes its memory from the arena and gives it back. How much depends only on the batch's shape, and
// grows with it, so one dry run of the largest batch (see IdleBackend) sizes them all.
#pragma once

#include "gpt/model/block.h"
#include "gpt/model/scales.h"
#include "gpt/model/staging.h"
#include "gpt/text/batch.h"

// How a pass trades time for memory. None of it changes the result beyond rounding.
struct Tiling {
    Recompute recompute = Recompute::mlp;
    int64_t head_tile = 0, mlp_tile = 0;  // rows; zero for the default

    // Spare memory goes to the first layers: so many recompute nothing, and so many more only their MLP.
    int64_t none_layers = 0, mlp_layers = 0;

    Recompute recompute_of(int64_t layer) const {
        if (layer < none_layers) return Recompute::none;
        return layer < none_layers + mlp_layers ? Recompute::mlp : recompute;
    }
};

// What a training pass needs of whoever owns the weights and gradients.
//
// Weights are awaited from the last stage to the first. Gradients are opened and finished from the first
// stage to the last, each once a pass and the next opened just before this one finishes. The exception is a
// tied embedding, which the head writes too: it is opened before all the others.
class StageOwner {
public:
    virtual ~StageOwner() = default;

    // Comes before the first op that reads the stage's weights.
    virtual void await_weights(int stage) = 0;

    // FP32 [1, the stage's size], which the pass adds to.
    virtual Tensor open_gradients(int stage) = 0;

    // Comes after the last op that writes them.
    virtual void finish_gradients(int stage) = 0;
};

// The weights that a step's first pass rounds to FP8, for itself and for the passes that follow.
struct RoundedWeights {
    std::vector<Modules> stages;                 // the model's own, but for those weights
    std::vector<std::vector<CopyRows>> pending;  // by stage: the roundings that have yet to run
};

class Model {
public:
    // `weights` is the flat range, [1, at least the table's size], and its type is the compute type.
    // `context` is the longest row or generated text to come. The rotary table stays in the arena.
    Model(Backend& backend, Arena& arena, const Config& config, Tensor weights, int64_t context,
          Tiling tiling = {});

    // Adds the counted tokens' losses to `loss_sum`, FP32 [1, 1], and the gradient of `scale` times their sum
    // to the owner's gradients. The layers that have scales multiply in FP8.
    void train(const Batch& batch, float scale, Tensor loss_sum, StageOwner& owner, const Scales& scales = {},
               RoundedWeights* rounded = nullptr);

    // They hold until the weights or the scales change. To take next to no memory, they overwrite the blocks'
    // own matrices, so the owner must write those again before any pass without them.
    RoundedWeights take_rounded_weights(const Scales& scales);

    // These, like generation, await no weights: the compute stream must already be behind their last update.
    void evaluate(const Batch& batch, Tensor loss_sum);

    // [rows * length], zero where masked. Waits for them.
    std::vector<float> token_losses(const Batch& batch, const Scales& scales = {});

    // The logits, FP32 [1, padded vocabulary], that follow the last of `tokens`. `cache` is [layers * its
    // context, 2 * kv_width], holds every earlier position's keys and values, and gains these tokens'.
    void predict(Tensor tokens, Tensor positions, Tensor cache, Tensor logits);

    const Config& config() const { return config_; }
    const ParameterTable& table() const { return table_; }
    Device device() const { return device_; }
    Type type() const { return type_; }
    int64_t context() const { return context_; }

private:
    struct Inputs;
    Inputs upload(const Batch& batch);
    Tensor counted_losses(const Batch& batch, const Scales& scales = {});
    Tensor embed(Tensor tokens, Tensor positions);
    Block block(int64_t layer, const Sequences& sequences, const Scales& scales = {},
                const RoundedWeights* rounded = nullptr) const;
    Tensor final_norm(Device device, Tensor x);
    Tensor head_weight() const;
    Head head(Device device, Tensor x, const Inputs& inputs, int64_t spare = 0);
    void add_losses(Tensor losses, Tensor loss_sum) const;

    Device device_;
    DeviceInfo info_;
    Config config_;
    ParameterTable table_;
    Type type_;
    int64_t context_;
    Tiling tiling_;
    std::vector<Modules> weights_;  // by stage
    Tensor angles_;
    Staging staging_;
};
