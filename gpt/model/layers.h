// The two tiled layers, whose wide tensors exist for only one tile of rows at a time.
#pragma once

#include "gpt/model/device.h"
#include "gpt/model/parameters.h"

// Makes the ops of a model's norms.
struct Normalizer {
    NormKind kind;
    float epsilon;

    Norm forward(const Module& norm, Tensor x, Tensor out) const {
        return {kind, epsilon, x, norm.weight, norm.bias, out};
    }

    // Adds x's gradient to the residual stream's, `dx`, unless that is `dout` itself.
    NormBackward backward(const Module& norm, Tensor x, Tensor dout, Tensor dx, const Module& gradients,
                          Tensor dx_sums, Tensor dx_fp8) const {
        const Tensor dresidual = dx.data == dout.data ? Tensor{} : dx;
        return {kind,           epsilon, x,     norm.weight, dout, dresidual, dx, gradients.weight,
                gradients.bias, dx_sums, dx_fp8};
    }
};

inline Normalizer normalizer(const Config& config) { return {config.norm(), config.epsilon}; }

// out = x + down(activation(up(norm(x))))
struct Mlp {
    Normalizer normalizer;
    Activation activation;
    Module norm, up, down;
    int64_t tile;  // the most rows at a time, unless the activations are kept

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

// Takes room for all that backward reads of a pass over x.
Mlp::Kept mlp_keep(Device device, const Mlp& mlp, Tensor x);

// `out` may be x.
void mlp_forward(Device device, const Mlp& mlp, Tensor x, Tensor out);

// The residual stream's gradient on its way through a layer. An FP8 layer's matmuls read a rounded copy, with
// a twin, that the norm above it wrote. So this layer's norm writes one in turn, with the scale of the layer
// below.
struct ResidualGradient {
    Tensor dx;             // arrives as the gradient of out, and leaves as that of x
    Tensor dout_fp8 = {};  // if this layer is FP8
    Tensor dx_fp8 = {};    // if the one below is; may share dout_fp8's memory

    Tensor dout() const { return either(dout_fp8, dx); }
    ResidualGradient row_range(int64_t first, int64_t count) const {
        return {dx.row_range(first, count), dout_fp8.row_range(first, count), dx_fp8.row_range(first, count)};
    }
};

void mlp_backward(Device device, const Mlp& mlp, Tensor x, const ResidualGradient& residual,
                  const MlpGradients& gradients);

// The logits and their cross-entropy, and in the same pass the gradients of `scale` * sum(losses).
struct Head {
    Tensor x;       // [rows, width], taken as Role::input
    Tensor weight;  // [padded vocabulary, width]
    int64_t vocab;
    Tensor counted_rows;  // optional, I32 [1, count]: the only rows to compute; absent means all
    Tensor targets;       // I32 [1, count]
    Tensor losses;        // output, FP32 [1, count]
    int64_t tile;         // the most rows at a time

    // Absent in evaluation.
    float scale = 1;      // 1 for the sum, 1 / count for the mean
    Tensor dx = {};       // output, [rows, width]
    Tensor dweight = {};  // FP32, added to
};

void head_loss(Device device, const Head& head);

// Tiles that cost no speed, for wide tensors of this type.
int64_t default_mlp_tile(const DeviceInfo& device, int64_t hidden, Type type = Type::bf16);

// A larger tile is a little faster, as it passes over the weight's gradient less often, so it may grow into
// `spare_bytes`.
int64_t default_head_tile(const DeviceInfo& device, int64_t padded_vocab, int64_t spare_bytes = 0,
                          Type type = Type::bf16);
