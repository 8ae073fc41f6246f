// One transformer block, for every family.
#pragma once

#include "gpt/model/layers.h"

// What backward computes again: nothing, the norms and the MLP's up-projection, or attention too.
enum class Recompute : uint8_t { none, mlp, block };

// What a pass over so many rows can spare for the head's tile; see default_head_tile.
int64_t spare_bytes(const Config& config, int64_t rows, Recompute mode);

// How the rows of an activation form sequences.
struct Sequences {
    int64_t length;
    Tensor positions;  // I32 [1, rows]
    Tensor documents;  // optional, as in Attention
};

// What forward leaves for backward. An activation that is absent here lives only while it is needed.
struct Kept {
    Tensor normed;    // [rows, width]
    Tensor qkv;       // [rows, queries | keys | values]
    Tensor rotated;   // [rows, queries | keys]; only with QK-norm, as otherwise they turn in place
    Tensor attended;  // [rows, queries]
    Tensor log_sums;  // see Attention
    Tensor mid;       // [rows, width]: the residual stream between attention and the MLP
    Mlp::Kept mlp;

    Tensor attended_fp8;  // FP8 only
};

// Gives the gradient of the bias that was last added to the block's input, which belongs to the block below.
using BiasBelow = std::function<Tensor()>;

struct Block {
    Device device, mlp_device;  // with attention's scalings, and the MLP's
    const Config& config;
    const Modules& weights;
    Sequences sequences;
    Tensor angles;
    int64_t mlp_tile;
    Tensor cache = {};  // for generation: [context, keys | values]
    Normalizer norm = normalizer(config);

    // Takes room for what the mode keeps of a pass over x.
    Kept keep(Recompute mode, Tensor x) const;

    // `out` may be x.
    void forward(Tensor x, Tensor out, const Kept& kept = {}) const;

    // A bias that is added to the residual stream gets its gradient free from the norm above it, so the
    // down-projection's is left to the caller. `dmid_fp8` is as in ResidualGradient, between the two halves.
    void backward(Tensor x, const ResidualGradient& residual, Tensor dmid_fp8, Kept kept,
                  const Modules& gradients, const BiasBelow& bias_below) const;

private:
    void attention_forward(Tensor x, Tensor mid, Kept kept) const;
    void attention_backward(Tensor x, const ResidualGradient& residual, Kept kept, const Modules& gradients,
                            const BiasBelow& bias_below) const;
    Tensor qkv_gradient(Tensor dmid, Tensor out_weight, const Kept& kept, const Modules& gradients) const;
    void attend_to_cache(const Kept& kept) const;
    void take_attended(Kept& kept, Tensor x) const;
    void take_missing(Kept& kept, Tensor x) const;
    void recompute_missing(Kept& kept, Tensor x) const;
    Tensor take_statistics(Tensor x) const;
    Tensor rotated(const Kept& kept) const;
    Rotary rotary(const Kept& kept) const;
    Attention attention(const Kept& kept) const;
    Mlp mlp(const Kept& kept) const;
};
