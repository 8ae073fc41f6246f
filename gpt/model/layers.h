// The two tiled layers, whose wide tensors exist for only one tile of rows at a time.
#pragma once

#include "gpt/model/parameters.h"
#include "kernels/arena.h"

// Where a layer runs its ops and takes its scratch memory, all of which it gives back.
struct Device {
    Backend& backend;
    Arena& arena;

    void run(const Op& op) const { backend.run(op); }
};

// out = x + down(activation(up(norm(x))))
struct Mlp {
    NormKind norm_kind;
    float epsilon;
    Activation activation;
    Module norm, up, down;
    int64_t tile;  // rows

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
    int64_t tile;         // rows

    // Absent in evaluation.
    float scale = 1;      // 1 for the sum, 1 / count for the mean
    Tensor dx = {};       // output, like x
    Tensor dweight = {};  // FP32, added to
};

void head_loss(Device device, const Head& head);

// Tiles that cost no speed.
int64_t default_mlp_tile(const DeviceInfo& device, int64_t rows, int64_t hidden);
int64_t default_head_tile(const DeviceInfo& device, int64_t padded_vocab);
