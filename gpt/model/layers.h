// The two tiled layers, whose wide tensors exist for only one tile of rows at a time.
#pragma once

#include "gpt/model/parameters.h"
#include "kernels/arena.h"

// Where a layer runs its ops and takes its scratch memory, all of which it gives back.
struct Device {
    Backend& backend;
    Arena& arena;

    void run(const Op& op) const { backend.run(op); }

    // Room for one row of `cols` elements for each row of x, in x's type.
    Tensor take(Tensor x, int64_t cols) const { return arena.take(x.type, x.rows, cols); }
};

// Makes the ops of a model's norms.
struct Normalizer {
    NormKind kind;
    float epsilon;

    Norm forward(const Module& norm, Tensor x, Tensor out) const {
        return {kind, epsilon, x, norm.weight, norm.bias, out};
    }

    // Adds x's gradient to the residual stream's, `dx`, unless that is `dout` itself.
    NormBackward backward(const Module& norm, Tensor x, Tensor dout, Tensor dx, const Module& gradients,
                          Tensor dx_sums) const {
        const Tensor dresidual = dx.data == dout.data ? Tensor{} : dx;
        return {kind,           epsilon, x, norm.weight, dout, dresidual, dx, gradients.weight,
                gradients.bias, dx_sums};
    }
};

inline Normalizer normalizer(const Config& config) { return {config.norm(), config.epsilon}; }

// out = x + down(activation(up(norm(x))))
struct Mlp {
    Normalizer normalizer;
    Activation activation;
    Module norm, up, down;
    int64_t tile;  // the most rows at a time

    // Optional, for all rows: forward fills them, and backward uses them up instead of recomputing them.
    struct Kept {
        Tensor normed, hidden, slopes;
    } kept = {};
};

// FP32, and added to. The down-projection's bias is not here: its gradient is the column sums of the
// output's, which come free to whoever computed that, as `dx_sums` does here.
struct MlpGradients {
    Module norm, up;
    Tensor down;
    Tensor dx_sums;  // optional
};

// `out` may be x.
void mlp_forward(Device device, const Mlp& mlp, Tensor x, Tensor out);

// `dx` arrives as the gradient of out, and leaves as that of x.
void mlp_backward(Device device, const Mlp& mlp, Tensor x, Tensor dx, const MlpGradients& gradients);

// The logits and their cross-entropy, and in the same pass the gradients of `scale` * sum(losses).
struct Head {
    Tensor x;       // [rows, width]
    Tensor weight;  // [padded vocabulary, width]
    int64_t vocab;
    Tensor counted_rows;  // optional, I32 [1, count]: the only rows to compute; absent means all
    Tensor targets;       // I32 [1, count]
    Tensor losses;        // output, FP32 [1, count]
    int64_t tile;         // the most rows at a time

    // Absent in evaluation.
    float scale = 1;      // 1 for the sum, 1 / count for the mean
    Tensor dx = {};       // output, like x
    Tensor dweight = {};  // FP32, added to
};

void head_loss(Device device, const Head& head);

// Tiles that cost no speed.
int64_t default_mlp_tile(const DeviceInfo& device, int64_t hidden);

// `spare_bytes` is memory that the pass needs later anyway. If a larger tile fits it, that is a little
// faster.
int64_t default_head_tile(const DeviceInfo& device, int64_t padded_vocab, int64_t spare_bytes = 0);
