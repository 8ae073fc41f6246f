// Every op that a back end runs. An op is a plain struct of views; fields marked "optional" may be absent.
//
// Weights and activations are in the run's compute type (BF16, or FP32 on the CPU) unless a type is named.
// Parameter gradients are FP32, and ops add to them. Arithmetic is FP32, and the same op on the same inputs
// gives the same bits. On the GPU, the rows of weights and activations start on 16-byte boundaries.
//
// An FP8 run keeps the compute type for all but the matmuls' operands. Fields that may be FP8 say so. Such a
// matrix has a multiple of 16 columns and any number of rows, and its twin a stride that 16 divides.
//
// Only ops that have an == are replayed as graphs. Those whose settings change with each step have none.
#pragma once

#include <variant>
#include <vector>

#include "kernels/tensor.h"

// A matrix as a matmul reads it.
struct Operand {
    Tensor values;
    bool transposed = false;

    Operand(Tensor values, bool transposed = false) : values(values), transposed(transposed) {}
    int64_t rows() const { return transposed ? values.cols : values.rows; }
    int64_t cols() const { return transposed ? values.rows : values.cols; }
    bool operator==(const Operand&) const = default;
};

inline Operand transposed(Tensor matrix) { return {matrix, true}; }

// The epilogues: what becomes of a matmul's [m, n] product before it reaches memory.
namespace epilogue {

// out = product + bias + residual, in the compute type or FP32.
struct Store {
    Tensor bias;      // optional, [1, n]
    Tensor residual;  // optional, [m, n] in out's type; may be `out`
    bool operator==(const Store&) const = default;
};

// out += product, in FP32: a weight's gradient, from a = transposed(the output's gradient).
struct Accumulate {
    Tensor bias_gradient;  // optional, [1, m]: gains the sum of each row of a
    bool operator==(const Accumulate&) const = default;
};

// out = activation(product + bias). If gated, the product is [gates | gated values] and out is [m, n / 2].
// With FP8 operands, out and slopes are E4M3.
struct Activate {
    Activation activation;
    Tensor bias;    // optional, [1, n]
    Tensor slopes;  // optional output, [m, n]: out's derivative by each element of the product
    bool operator==(const Activate&) const = default;
};

// out = product * slopes: the way back through Activate. If that was gated, slopes and out are [m, 2 n], and
// the product multiplies both halves. With FP8 operands, slopes are E4M3 and out is E5M2.
struct TimesSlopes {
    Tensor slopes;  // may share out's memory
    bool operator==(const TimesSlopes&) const = default;
};

}  // namespace epilogue

// out = epilogue(a b), with a [m, k] and b [k, n]. Weights are stored [outputs, inputs].
//
// Both operands may be FP8, in one of three ways. Only the first may keep its sums in the tensor cores' own
// precision, which is less than FP32.
//   forward            a E4M3,               b transposed(E4M3)    Store, Activate
//   input's gradient   a E5M2,               b E4M3 with a twin    Store, TimesSlopes
//   weight's gradient  a transposed(E5M2),   b E4M3                Accumulate
// In the last, one operand has a twin, and it is b wherever there is a bias.
struct Matmul {
    Operand a, b;
    Tensor out;
    std::variant<epilogue::Store, epilogue::Accumulate, epilogue::Activate, epilogue::TimesSlopes> epilogue;
    bool operator==(const Matmul&) const = default;
};

// The logits matmul and the cross-entropy of one tile of rows.
//
// The gradient of `scale` * sum(losses) by the logits is row_scales[r] * dlogits[r]. Leaving that factor out
// of the wide matrix lets a back end store exponentials before it knows their sum.
//
// In training, x and weight may be E4M3. Then dlogits is E5M2 with no scaling, and each row's factor is
// chosen to make its target's entry exactly -fp8_target_gradient.
constexpr float fp8_target_gradient = 1 << 15;
struct LogitsLoss {
    Tensor x;           // [rows, width]
    Tensor weight;      // [padded vocabulary, width]
    Tensor targets;     // I32 [1, rows]; a negative one is masked, and has zero loss and gradient
    int64_t vocab;      // later columns are padding, with no probability and zero gradient
    float scale;        //
    Tensor losses;      // FP32 [1, rows]
    Tensor dlogits;     // [rows, padded vocabulary]; only scratch without `row_scales`
    Tensor row_scales;  // optional, FP32 [1, rows]; absent in evaluation
    bool operator==(const LogitsLoss&) const = default;
};

// out[r] = table[tokens[r]] + position_table[positions[r]]
struct Embed {
    Tensor tokens, positions;  // I32 [1, rows]
    Tensor table;              // [padded vocabulary, width]
    Tensor position_table;     // optional, [context, width]
    Tensor out;                // [rows, width]
    bool operator==(const Embed&) const = default;
};

// dtable[indices[r]] += dout[r], for either of Embed's tables.
struct EmbedBackward {
    Tensor indices;  // I32 [1, rows]
    Tensor dout;     // [rows, width]
    Tensor dtable;   // FP32 [entries, width]
    bool operator==(const EmbedBackward&) const = default;
};

enum class NormKind : uint8_t { layer, rms };

struct Norm {
    NormKind kind;
    float epsilon;
    Tensor x;     // [rows, width]
    Tensor gain;  // [1, width]
    Tensor bias;  // optional, [1, width]
    Tensor out;   // [rows, width]; may be E4M3
    bool operator==(const Norm&) const = default;
};

// Takes each row's statistics from x again, which costs no memory traffic.
struct NormBackward {
    NormKind kind;
    float epsilon;
    Tensor x, gain, dout;
    Tensor dresidual;  // optional, [rows, width]: added to dx
    Tensor dx;         // may be `dresidual` or `dout`
    Tensor dgain;      // FP32 [1, width]
    Tensor dbias;      // optional, FP32 [1, width]
    Tensor dx_sums;    // optional, FP32 [1, width]: gains dx's column sums, the gradient of a bias added to x
    Tensor dx_fp8 = {};  // optional, E5M2: dx again
    bool operator==(const NormBackward&) const = default;
};

// Rotary positions on the query and key heads, each after its own RMSNorm where gains are given.
// Element i of a head turns with element i + head_size / 2.
struct Rotary {
    Tensor x;                     // [rows, (query heads + key heads) * head_size]
    int64_t query_heads;          //
    Tensor positions;             // I32 [1, rows]
    Tensor angles;                // FP32 [context, head_size]: a position's cosines, then its sines
    Tensor query_gain, key_gain;  // optional, [1, head_size]
    float epsilon;                //
    Tensor out;                   // like x; may be x
    bool operator==(const Rotary&) const = default;
};

// Both in turn, or at once where a back end can: a Store with no residual, whose first columns are rotary.x.
struct RotatedMatmul {
    Matmul projection;
    Rotary rotary;
    bool operator==(const RotatedMatmul&) const = default;
};

struct RotaryBackward {
    Rotary forward;                 // its `out` is not read, nor is x without gains
    Tensor dx;                      // arrives as the gradient of out, and leaves as that of x
    Tensor dquery_gain, dkey_gain;  // FP32 [1, head_size], where there are gains
    Tensor dx_fp8 = {};             // optional, E5M2 with no twin: takes the result in place of dx
    bool operator==(const RotaryBackward&) const = default;
};

// Causal attention with scores scaled by 1 / sqrt(head_size). The rows are whole sequences, end to end.
struct Attention {
    Tensor q;             // [rows, heads * head_size]
    Tensor k, v;          // [rows, key/value heads * head_size]; consecutive query heads share one
    int64_t length;       // tokens in a sequence
    int64_t head_size;    // a multiple of 8, up to 128
    Tensor documents;     // optional, I32 [rows, 2]: where in its sequence a token's document begins and ends
    Tensor out;           // like q
    Tensor log_sums;      // FP32, shaped by `attention_statistics`; its contents are the back end's own
    Tensor out_fp8 = {};  // optional, E4M3 with no twin: out again
    bool operator==(const Attention&) const = default;
};

// The shape of a tensor that holds one number for each query and head, padded so that tiles load whole.
struct StatisticsShape {
    int64_t rows, cols;
};
constexpr StatisticsShape attention_statistics(int64_t sequences, int64_t heads, int64_t length) {
    return {sequences * heads, round_up(length, 128)};
}

struct AttentionBackward {
    Attention forward;  // as it ran
    Tensor dout;
    Tensor dq, dk, dv;  // dv, or all three, may be E5M2 with no twin
    Tensor deltas;      // scratch, like log_sums
    bool operator==(const AttentionBackward&) const = default;
};

// Both in turn, or partly at once: an input's gradient with a plain Store, whose `out` is attention.dout.
struct ProjectedAttentionBackward {
    Matmul projection;
    AttentionBackward attention;
    bool operator==(const ProjectedAttentionBackward&) const = default;
};

// Attention for generation: row r is the token at positions[r], and sees the cache up to and including it.
struct CachedAttention {
    Tensor q;             // [rows, heads * head_size]
    Tensor keys, values;  // [context, key/value heads * head_size], already holding these rows' own
    Tensor positions;     // I32 [1, rows]
    int64_t head_size;
    Tensor out;  // like q
    bool operator==(const CachedAttention&) const = default;
};

// to[to_rows[i]] = scales[i] * from[from_rows[i]], between any two floating types: a gather, a scatter, a
// cast. Of the FP8 types it takes E4M3, on either side; `to` has no twin where rows are scattered.
struct CopyRows {
    Tensor from, to;            // may be the same where no row moves
    Tensor from_rows, to_rows;  // optional, I32 [1, count]; absent means row i
    Tensor scales;              // optional, FP32 [1, count]
    bool operator==(const CopyRows&) const = default;
};

struct Zero {
    Tensor out;  // contiguous
    bool operator==(const Zero&) const = default;
};

// total[0] += the sum of x's elements, or of their squares.
struct Sum {
    Tensor x;  // FP32, contiguous
    bool squares;
    Tensor total;  // FP32 [1, 1]
    bool operator==(const Sum&) const = default;
};

// One fused pass of clipping and AdamW over a flat range. Changes nothing if the norm is not finite.
struct AdamW {
    AdamWSettings settings;
    int64_t updates;                           // how many earlier steps were applied
    Tensor squared_norm;                       // FP32 [1, 1], of the whole model's gradient
    float clip;                                // the largest norm that is left unscaled; zero for no clipping
    Tensor gradients, master, mean, variance;  // FP32 [1, n]
    Tensor weights;                            // optional, [1, n]: receives master in its own type
};

// Chooses the next scale of each of n FP8 tensors from its peak, a fading memory of its largest magnitude on
// any rank, and clears `largest`. If a tensor saturated or was far too small for its scale, the norm becomes
// infinite, so that no update follows. A norm that is already not finite leaves the scales as they are.
struct Rescale {
    Tensor scalings;      // FP32 [ranks, 2 n]: each rank's Scalings
    Tensor types;         // I32 [1, n]: each tensor's Type
    Tensor peaks;         // FP32 [1, n]; zero until a tensor is not all zeros
    Tensor squared_norm;  // FP32 [1, 1]
    Tensor misfit;        // output, I32 [1, 1]: whether this op made the norm infinite
};

// The next three ops make up Muon. They work on matrices of one shape, and a "stack" holds several such
// matrices one below the other, contiguously.
struct MuonMatrix {
    Tensor gradients, master, mean;  // FP32; all four are contiguous
    Tensor weights;
    float rate = 1;  // multiplies Descend's
};
constexpr int most_muon_matrices = 80;  // in one op

// Clips the gradients and adds them to the means. Changes no mean if the norm is not finite.
struct Momentum {
    std::vector<MuonMatrix> matrices;
    float momentum;
    Tensor squared_norm;  // these two as in AdamW
    float clip;
    Tensor directions;  // a stack: each Nesterov direction, divided by its length
};

// out = scale * a b + addend_scale * addend + diagonal * I, for each of the `count` matrices in these stacks.
struct StackedMatmul {
    int64_t count;
    Operand a, b;  // it is each matrix that is transposed, not the stack
    Tensor out;
    float scale = 1;
    Tensor addend = {};  // optional
    float addend_scale = 0, diagonal = 0;
    bool operator==(const StackedMatmul&) const = default;
};

// weights = master = kept * master - rate * direction. Changes nothing if the norm is not finite.
struct Descend {
    std::vector<MuonMatrix> matrices;
    Tensor directions;  // a stack
    float rate, kept;
    Tensor squared_norm;
};

using Op =
    std::variant<Matmul, LogitsLoss, Embed, EmbedBackward, Norm, NormBackward, Rotary, RotatedMatmul,
                 RotaryBackward, Attention, AttentionBackward, ProjectedAttentionBackward, CachedAttention,
                 CopyRows, Zero, Sum, Rescale, AdamW, Momentum, StackedMatmul, Descend>;
