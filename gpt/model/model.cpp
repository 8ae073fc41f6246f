#include "gpt/model/model.h"

#include <utility>

// A batch on the device.
struct Model::Inputs {
    Tensor tokens;  // I32 [1, rows]
    Sequences sequences;
    Tensor counted_rows, targets;  // as in Head
};

Model::Model(Backend& backend, Arena& arena, const Config& config, Tensor weights, int64_t context,
             Tiling tiling)
    : device_{backend, arena},
      info_(backend.info()),
      config_(config),
      table_(config),
      type_(weights.type),
      context_(config.rotary() ? context : std::min(context, config.context)),
      tiling_(tiling) {
    for (const Stage& stage : table_.stages)
        weights_.push_back(
            table_.modules(int(weights_.size()), weights.col_range(stage.begin, stage.size())));
    if (config.rotary()) angles_ = arena.take(Type::f32, context, config.head_size);
    if (angles_ && !arena.only_counts()) {  // the planner makes hundreds of models
        std::vector<float> angles = rotary_angles(config, context);
        backend.copy(angles_, {angles.data(), Type::f32, context, config.head_size});
        backend.finish(backend.record());
    }
}

void Model::train(const Batch& batch, float scale, Tensor loss_sum, StageOwner& owner, const Scales& scales,
                  RoundedWeights* rounded) {
    const Arena::Scope scope(device_.arena);
    const Inputs inputs = upload(batch);
    const int top = ParameterTable::head_stage(), bottom = table_.embedding_stage();

    const auto await_weights = [&](int stage) {
        owner.await_weights(stage);
        if (!rounded) return;
        for (const CopyRows& rounding : std::exchange(rounded->pending[stage], {})) device_.run(rounding);
    };

    // Forward. stream[l] is the input of block l, and the last is that of the head.
    await_weights(bottom);
    std::vector<Tensor> stream = {embed(inputs.tokens, inputs.sequences.positions)};
    std::vector<Kept> kept;
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
        const Block block = this->block(layer, inputs.sequences, scales, rounded);
        await_weights(table_.block_stage(layer));
        kept.push_back(block.keep(tiling_.recompute_of(layer), stream[layer]));
        stream.push_back(device_.take(stream[layer], config_.width));
        block.forward(stream[layer], stream[layer + 1], kept[layer]);
    }
    await_weights(top);

    std::vector<Modules> gradients(table_.stages.size());
    const auto open = [&](int stage) {
        gradients[stage] = table_.modules(stage, owner.open_gradients(stage));
    };
    const auto open_below = [&](int stage) {
        if (stage + 1 != bottom || !config_.tied) open(stage + 1);
        return gradients[stage + 1].down.bias;
    };
    if (config_.tied) open(bottom);
    open(top);

    // The head runs forward and backward at once. From there down, dx is the residual stream's gradient.
    const Tensor dx = device_.take(stream.back(), config_.width);
    {
        const Arena::Scope head_scope(device_.arena);
        const Device device = device_.with(scales.head());
        Head head =
            this->head(device, stream.back(), inputs, spare_bytes(config_, dx.rows, tiling_.recompute));
        if (rounded) head.weight = rounded->stages[top].head.weight;
        head.scale = scale;
        head.dx = dx;
        head.dweight = config_.tied ? gradients[bottom].tokens.weight : gradients[top].head.weight;
        head_loss(device, head);
        add_losses(head.losses, loss_sum);
    }

    // All FP8 layers read it from the same memory, each with its own scale.
    const Tensor dx_fp8 = device_.with(scales.any()).take_fp8(dx, dx.cols, Role::dout, Twinned::yes);
    const auto dx_for = [&](Scaling* layer) { return device_.with(layer).reuse_fp8(dx_fp8, Role::dout); };
    const auto dx_below = [&](int64_t layer) { return layer > 0 ? dx_for(scales.mlp(layer - 1)) : Tensor{}; };
    device_.run(normalizer(config_).backward(weights_[top].final_norm, stream.back(), dx, dx,
                                             gradients[top].final_norm, open_below(top),
                                             dx_below(config_.layers)));
    owner.finish_gradients(top);

    for (int64_t layer = config_.layers - 1; layer >= 0; --layer) {
        const int stage = table_.block_stage(layer);
        block(layer, inputs.sequences, scales, rounded)
            .backward(stream[layer], {dx, dx_below(layer + 1), dx_below(layer)},
                      dx_for(scales.attention(layer)), kept[layer], gradients[stage],
                      [&] { return open_below(stage); });
        owner.finish_gradients(stage);
    }

    device_.run(EmbedBackward{inputs.tokens, dx, gradients[bottom].tokens.weight});
    if (!config_.rotary())
        device_.run(EmbedBackward{inputs.sequences.positions, dx, gradients[bottom].positions.weight});
    owner.finish_gradients(bottom);
}

// An FP8 matrix and its twin are as large as the original. So each block's go where the block before had its
// own, which have been rounded by then, and only the first block's and the head's need room.
RoundedWeights Model::take_rounded_weights(const Scales& scales) {
    RoundedWeights rounded{weights_, std::vector<std::vector<CopyRows>>(weights_.size())};
    const auto move = [&](int stage, Module Modules::* module, Scaling* scalings, Role role, Tensor& vacant) {
        if (!scalings) return;
        Tensor& weight = (rounded.stages[stage].*module).weight;
        const Tensor room =
            device_.with(scalings).split_fp8(vacant ? vacant : device_.take(weight, weight.cols), role);
        vacant = std::exchange(weight, room);
        rounded.pending[stage].push_back({vacant, room});
    };
    Tensor qkv, out, up, down, head;
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
        const int stage = table_.block_stage(layer);
        move(stage, &Modules::qkv, scales.attention(layer), Role::in_weight, qkv);
        move(stage, &Modules::out, scales.attention(layer), Role::out_weight, out);
        move(stage, &Modules::up, scales.mlp(layer), Role::in_weight, up);
        move(stage, &Modules::down, scales.mlp(layer), Role::out_weight, down);
    }
    const int top = ParameterTable::head_stage();
    rounded.stages[top].head.weight = head_weight();
    move(top, &Modules::head, scales.head(), Role::in_weight, head);
    return rounded;
}

void Model::evaluate(const Batch& batch, Tensor loss_sum) {
    const Arena::Scope scope(device_.arena);
    add_losses(counted_losses(batch), loss_sum);
}

std::vector<float> Model::token_losses(const Batch& batch, const Scales& scales) {
    const Arena::Scope scope(device_.arena);
    const Tensor on_device = counted_losses(batch, scales);
    std::vector<float> counted(on_device.cols), losses;
    if (!counted.empty()) device_.backend.copy({counted.data(), Type::f32, 1, on_device.cols}, on_device);
    device_.backend.finish(device_.backend.record());
    auto next = counted.begin();
    losses.reserve(batch.targets.size());
    for (const int32_t target : batch.targets) losses.push_back(target == masked_target ? 0 : *next++);
    return losses;
}

// The forward pass alone, in which one residual stream serves every block.
Tensor Model::counted_losses(const Batch& batch, const Scales& scales) {
    const Inputs inputs = upload(batch);
    const Tensor x = embed(inputs.tokens, inputs.sequences.positions);
    for (int64_t layer = 0; layer < config_.layers; ++layer)
        block(layer, inputs.sequences, scales).forward(x, x);
    const Device device = device_.with(scales.head());
    const Head head = this->head(device, x, inputs);
    head_loss(device, head);
    return head.losses;
}

void Model::predict(Tensor tokens, Tensor positions, Tensor cache, Tensor logits) {
    const Arena::Scope scope(device_.arena);
    const Tensor x = embed(tokens, positions);
    const int64_t slots = cache.rows / config_.layers;
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
        Block block = this->block(layer, {x.rows, positions});
        block.cache = cache.row_range(layer * slots, slots);
        block.forward(x, x);
    }
    device_.run(Matmul{final_norm(device_, x.row_range(x.rows - 1, 1)), transposed(head_weight()), logits,
                       epilogue::Store{}});
}

Tensor Model::embed(Tensor tokens, Tensor positions) {
    const Modules& weights = weights_[table_.embedding_stage()];
    const Tensor x = device_.arena.take(type_, tokens.cols, config_.width);
    device_.run(Embed{tokens, positions, weights.tokens.weight, weights.positions.weight, x});
    return x;
}

static Type wide_type(Device device) { return device.fp8() ? Type::e4m3 : Type::bf16; }

Block Model::block(int64_t layer, const Sequences& sequences, const Scales& scales,
                   const RoundedWeights* rounded) const {
    const Device mlp = device_.with(scales.mlp(layer));
    const int64_t tile =
        tiling_.mlp_tile ? tiling_.mlp_tile : default_mlp_tile(info_, config_.hidden, wide_type(mlp));
    return {device_.with(scales.attention(layer)),
            mlp,
            config_,
            (rounded ? rounded->stages : weights_)[table_.block_stage(layer)],
            sequences,
            angles_,
            tile};
}

Tensor Model::final_norm(Device device, Tensor x) {
    const Tensor normed = device.take(x, config_.width, Role::input);
    device_.run(normalizer(config_).forward(weights_[ParameterTable::head_stage()].final_norm, x, normed));
    return normed;
}

Tensor Model::head_weight() const {
    return config_.tied ? weights_[table_.embedding_stage()].tokens.weight
                        : weights_[ParameterTable::head_stage()].head.weight;
}

Head Model::head(Device device, Tensor x, const Inputs& inputs, int64_t spare) {
    const int64_t tile = tiling_.head_tile
                             ? tiling_.head_tile
                             : default_head_tile(info_, config_.padded_vocab(), spare, wide_type(device));
    const Tensor losses = device_.arena.take(Type::f32, 1, x.rows).col_range(0, inputs.targets.cols);
    return {final_norm(device, x), head_weight(), config_.vocab, inputs.counted_rows,
            inputs.targets,        losses,        tile};
}

void Model::add_losses(Tensor losses, Tensor loss_sum) const {
    if (losses.cols > 0) device_.run(Sum{losses, false, loss_sum});
}

// The batch's lists travel as one copy. Masked targets are left behind, so the head never sees their rows.
Model::Inputs Model::upload(const Batch& batch) {
    require(batch.length <= context_, "rows of ", batch.length,
            " tokens are longer than the model's context of ", context_, "; lower --seq");
    const int64_t rows = batch.rows * batch.length;
    std::vector<int32_t> counted_rows, targets;
    for (int32_t row = 0; row < rows; ++row) {
        if (batch.targets[row] == masked_target) continue;
        counted_rows.push_back(row);
        targets.push_back(batch.targets[row]);
    }
    check_tokens(config_, batch.inputs);
    check_tokens(config_, targets);

    // Room for four lists of up to one number a row, and for the documents' two.
    const int64_t padded_rows = round_up(rows, 64);
    const Tensor room = device_.arena.take(Type::i32, 1, 6 * padded_rows);
    std::vector<int32_t> packed;
    const auto pack = [&](const std::vector<int32_t>& list) {
        const int64_t first = round_up(std::ssize(packed), padded_rows);
        packed.resize(first);
        packed.append_range(list);
        return room.col_range(first, std::ssize(list));
    };
    Inputs inputs{pack(batch.inputs), {batch.length, pack(batch.positions)}};
    inputs.targets = pack(targets);
    if (std::ssize(targets) < rows) inputs.counted_rows = pack(counted_rows);
    if (!batch.documents.empty()) inputs.sequences.documents = pack(batch.documents).reshaped(rows, 2);
    packed.resize(room.cols);
    staging_.upload(device_.backend, packed, room);
    return inputs;
}
