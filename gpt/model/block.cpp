#include "gpt/model/block.h"

using namespace epilogue;

// mid = x   + out(attention(rotary(qkv(norm(x)))))
// out = mid + down(activation(up(norm(mid))))
void Block::forward(Tensor x, Tensor out, const Kept& kept) const {
    const Tensor mid = kept.mid ? kept.mid : out;
    attention_forward(x, mid, kept);
    mlp_forward(mlp_device, mlp(kept), mid, out);
}

void Block::attention_forward(Tensor x, Tensor mid, Kept kept) const {
    const Arena::Scope scope(device.arena);
    kept.normed = device.with_rows(kept.normed);
    take_missing(kept, x);
    const Tensor qkv = device.operand(weights.qkv.weight, Role::in_weight, Twinned::no);
    const Tensor out = device.operand(weights.out.weight, Role::out_weight, Twinned::no);
    const Tensor attended = either(kept.attended_fp8, kept.attended);

    device.run(norm.forward(weights.attention_norm, x, kept.normed));
    const Matmul project{kept.normed, transposed(qkv), kept.qkv, Store{weights.qkv.bias}};
    device.run(config.rotary() ? Op(RotatedMatmul{project, rotary(kept)}) : project);
    cache ? attend_to_cache(kept) : device.run(attention(kept));
    device.run(Matmul{attended, transposed(out), mid, Store{weights.out.bias, x}});
}

void Block::backward(Tensor x, const ResidualGradient& residual, Tensor dmid_fp8, Kept kept,
                     const Modules& gradients, const BiasBelow& bias_below) const {
    const Arena::Scope scope(device.arena);
    if (!kept.mid) {  // only x was kept; the MLP's backward recomputes what it needs by itself
        kept = keep(Recompute::mlp, x);
        attention_forward(x, kept.mid, kept);
    }
    mlp_backward(mlp_device, mlp(kept), kept.mid, {residual.dx, residual.dout_fp8, dmid_fp8},
                 {gradients.mlp_norm, gradients.up, gradients.down.weight, gradients.out.bias});
    attention_backward(x, {residual.dx, dmid_fp8, residual.dx_fp8}, kept, gradients, bias_below);
}

void Block::attention_backward(Tensor x, const ResidualGradient& residual, Kept kept,
                               const Modules& gradients, const BiasBelow& bias_below) const {
    recompute_missing(kept, x);
    const Tensor qkv = device.operand(weights.qkv.weight, Role::in_weight, Twinned::yes);
    const Tensor out = device.operand(weights.out.weight, Role::out_weight, Twinned::yes);
    const Tensor attended = either(kept.attended_fp8, kept.attended), dmid = residual.dout();
    const Tensor dnormed = kept.mid;  // which nothing reads by then

    device.run(Matmul{transposed(dmid), attended, gradients.out.weight, Accumulate{}});
    const Tensor dqkv = qkv_gradient(dmid, out, kept, gradients);
    device.run(Matmul{transposed(dqkv), kept.normed, gradients.qkv.weight, Accumulate{gradients.qkv.bias}});
    device.run(Matmul{dqkv, qkv, dnormed, Store{}});
    device.run(norm.backward(weights.attention_norm, x, dnormed, residual.dx, gradients.attention_norm,
                             bias_below(), residual.dx_fp8));
}

// Back through the output projection, attention and the rotation. Whichever is the last to touch a part
// rounds it to FP8.
Tensor Block::qkv_gradient(Tensor dmid, Tensor out_weight, const Kept& kept, const Modules& gradients) const {
    const int64_t q = config.query_width(), kv = config.kv_width();
    const Tensor dattended = device.take(kept.attended, q);
    const Tensor dqkv = device.take(dattended, q + 2 * kv, Role::dproduct), dqk = dqkv.col_range(0, q + kv);
    const Tensor drotated = device.fp8() && config.rotary() ? device.take(dattended, q + kv) : dqk;

    const AttentionBackward backward{attention(kept),
                                     dattended,
                                     drotated.col_range(0, q),
                                     drotated.col_range(q, kv),
                                     dqkv.col_range(q + kv, kv),
                                     take_statistics(dattended)};
    device.run(ProjectedAttentionBackward{{dmid, out_weight, dattended, Store{}}, backward});
    if (config.rotary())
        device.run(RotaryBackward{rotary(kept), drotated, gradients.query_norm.weight,
                                  gradients.key_norm.weight, device.fp8() ? dqk : Tensor{}});
    return dqkv;
}

Kept Block::keep(Recompute mode, Tensor x) const {
    Kept kept;
    if (mode == Recompute::block) return kept;
    kept.qkv = device.take(x, config.qkv_width());
    take_attended(kept, x);
    kept.mid = device.take(x, config.width);
    if (mode == Recompute::mlp) return kept;
    kept.normed = device.keep_input(x);
    if (config.qk_norm()) kept.rotated = device.take(x, config.qk_width());
    kept.mlp = mlp_keep(mlp_device, mlp(kept), x);
    return kept;
}

void Block::take_attended(Kept& kept, Tensor x) const {
    kept.attended = device.take(x, config.query_width());
    kept.attended_fp8 = device.take_fp8(x, config.query_width(), Role::inner);
    kept.log_sums = take_statistics(x);
}

void Block::take_missing(Kept& kept, Tensor x) const {
    if (!kept.normed) kept.normed = device.take(x, config.width, Role::input);
    if (!kept.qkv)
        kept.qkv = device.take(x, config.qkv_width());
    else if (config.qk_norm() && !kept.rotated)
        kept.rotated = device.take(x, config.qk_width());
    if (!kept.attended) take_attended(kept, x);
}

void Block::recompute_missing(Kept& kept, Tensor x) const {
    if (kept.normed) return;
    // The MLP's backward was the last to read `mid`.
    kept.normed = either(device.take_fp8(x, config.width, Role::input, Twinned::yes), kept.mid);
    take_missing(kept, x);
    device.run(norm.forward(weights.attention_norm, x, kept.normed));
    if (config.qk_norm()) device.run(rotary(kept));
}

Tensor Block::take_statistics(Tensor x) const {
    const auto [rows, cols] = attention_statistics(x.rows / sequences.length, config.heads, sequences.length);
    return device.arena.take(Type::f32, rows, cols);
}

// Where the queries and keys are once they have turned. QK-norm's backward needs them as they were, too.
Tensor Block::rotated(const Kept& kept) const {
    return kept.rotated ? kept.rotated : kept.qkv.col_range(0, config.qk_width());
}

Rotary Block::rotary(const Kept& kept) const {
    return {.x = kept.qkv.col_range(0, config.qk_width()),
            .query_heads = config.heads,
            .positions = sequences.positions,
            .angles = angles,
            .query_gain = weights.query_norm.weight,
            .key_gain = weights.key_norm.weight,
            .epsilon = config.epsilon,
            .out = rotated(kept)};
}

Attention Block::attention(const Kept& kept) const {
    return {.q = rotated(kept).col_range(0, config.query_width()),
            .k = rotated(kept).col_range(config.query_width(), config.kv_width()),
            .v = kept.qkv.col_range(config.qk_width(), config.kv_width()),
            .length = sequences.length,
            .head_size = config.head_size,
            .documents = sequences.documents,
            .out = kept.attended,
            .log_sums = kept.log_sums,
            .out_fp8 = kept.attended_fp8};
}

void Block::attend_to_cache(const Kept& kept) const {
    const int64_t q = config.query_width(), kv = config.kv_width();
    device.run(CopyRows{.from = kept.qkv.col_range(q, 2 * kv), .to = cache, .to_rows = sequences.positions});
    device.run(CachedAttention{kept.qkv.col_range(0, q), cache.col_range(0, kv), cache.col_range(kv, kv),
                               sequences.positions, config.head_size, kept.attended});
}

Mlp Block::mlp(const Kept& kept) const {
    return {norm, config.activation(), weights.mlp_norm, weights.up, weights.down, mlp_tile, kept.mlp};
}

// Attention's backward takes scratch once the head is done. And a pass that keeps every MLP's activations is
// after speed, so it will not miss another twelfth of them.
int64_t spare_bytes(const Config& config, int64_t rows, Recompute mode) {
    const int64_t scratch = (config.query_width() + config.qkv_width()) * size_of(Type::bf16);
    return rows * std::max(scratch, mode == Recompute::none ? config.layers * config.hidden / 4 : 0);
}
