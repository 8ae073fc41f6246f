// One transformer block, for every family.
#pragma once

#include "gpt/model/layers.h"

// What backward computes again: nothing, the norms and the MLP's up-projection, or attention too.
enum class Recompute : uint8_t { none, mlp, block };

// How the rows of an activation form sequences.
struct Sequences {
    int64_t length;
    Tensor positions;  // I32 [1, rows]
    Tensor documents;  // optional, as in Attention
};

// The activations that forward leaves for backward. Any that is absent lives only while it is needed.
struct Kept {
    Tensor normed, qkv, rotated, attended, log_sums, mid;
    Mlp::Kept mlp;
};

struct Block {
    Device device;
    const Config& config;
    const Modules& weights;
    Sequences sequences;
    Tensor angles;
    int64_t mlp_tile;
    Tensor cache = {};  // for generation: [context, keys | values]

    // Takes room for what the mode keeps of a pass over x.
    Kept keep(Recompute mode, Tensor x) const;

    // `out` may be x.
    void forward(Tensor x, Tensor out, const Kept& kept = {}) const;

    // `dx` arrives as the gradient of out, and leaves as that of x. The gradient of the down-projection's
    // bias is the caller's to add, and in return `dx_sums` may name the one below.
    void backward(Tensor x, Tensor dx, Kept kept, const Modules& gradients,
                  const std::function<Tensor()>& dx_sums) const;
};
