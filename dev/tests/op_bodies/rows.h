// The memory-bound ops, and the matmul that rotates.
#pragma once

#include "dev/tests/op_bodies/matmul.h"
#include "kernels/rescale.h"

namespace op_bodies {

// With `skewed`, one token is over half of the text and a few more are most of the rest.
inline void embed(Trial& trial, int64_t rows, int64_t width, int64_t vocab, Options options) {
    std::vector<int32_t> tokens = trial.indices(rows, vocab);
    for (int32_t& token : tokens) {
        if (options & skewed) token = int32_t(std::pow(trial.uniform(), 16) * double(vocab - 1));
    }
    tokens.back() = int32_t(vocab - 1);
    const Embed op{trial.integers(tokens), trial.integers(trial.indices(rows, 50)),
                   trial.input(trial.normal(vocab, width)),
                   options & positions ? trial.input(trial.normal(50, width)) : Tensor{},
                   trial.output(rows, width)};
    const EmbedBackward backward{op.tokens, trial.input(trial.normal(rows, width)),
                                 gradient(trial, vocab, width)};
    trial.run(op);
    trial.run(backward);
    trial.expect("out", op.out);
    trial.expect("dtable", backward.dtable, fp32_only);
}

// Epsilon is large enough to matter. `in_place` writes dx over dresidual if there is one, and else over dout.
inline void norm(Trial& trial, int64_t rows, int64_t width, Options options, float mean = 0.5f) {
    const Norm op{
        options & rms ? NormKind::rms : NormKind::layer, 0.1f,
        trial.input(trial.normal(rows, width, 1, mean)), vector_if(trial, true, width, 1),
        vector_if(trial, options & bias, width),         output(trial, rows, width, Type::e4m3, options)};
    const Tensor dout = trial.variable(trial.normal(rows, width, 1, 0.25f));
    const Tensor dresidual = options & residual ? trial.variable(trial.normal(rows, width)) : Tensor{};
    const Tensor dx = options & in_place ? (dresidual ? dresidual : dout) : trial.output(rows, width);
    const NormBackward backward{op.kind,
                                op.epsilon,
                                op.x,
                                op.gain,
                                dout,
                                dresidual,
                                dx,
                                gradient(trial, 1, width),
                                gradient(trial, 1, width, options & bias),
                                gradient(trial, 1, width, options & bias),
                                fp8_output(trial, rows, width, Type::e5m2, options)};
    trial.run(op);
    trial.run(backward);
    trial.expect("out", op.out);
    trial.expect("dx", dx);
    trial.expect("dx_fp8", backward.dx_fp8);
    trial.expect("dgain", backward.dgain, fp32_only);
    trial.expect("dbias", backward.dbias, fp32_only);
    trial.expect("dx_sums", backward.dx_sums);  // of dx before or after it is rounded
}

inline Rotary rotation(Trial& trial, Tensor x, Tensor out, Heads heads, Options options) {
    const int64_t context = 40, half = heads.size / 2;
    Values angles{context, heads.size};
    for (int64_t i = 0; i < context * half; ++i) {
        const float angle = 7 * trial.uniform();
        angles(i / half, i % half) = std::cos(angle);
        angles(i / half, half + i % half) = std::sin(angle);
    }
    return {x,
            heads.query,
            trial.integers(trial.indices(x.rows, context)),
            trial.input(angles, Type::f32),
            vector_if(trial, options & gains, heads.size, 1),
            vector_if(trial, options & gains, heads.size, 1),
            0.1f,
            out};
}

// As in the model, queries and keys turn in place unless they are normed.
inline void rotated_matmul(Trial& trial, int64_t rows, int64_t depth, Heads heads, Options options) {
    const int64_t turning = (heads.query + heads.shared) * heads.size;
    const Product p{rows, turning + heads.shared * heads.size, depth, "nt", options & fp8};
    const Tensor qkv = trial.output(rows, p.n), qk = qkv.col_range(0, turning);
    const Tensor out = options & gains ? trial.output(rows, turning) : qk;
    trial.run(RotatedMatmul{p.op(trial, qkv, epilogue::Store{vector_if(trial, options & bias, p.n)}),
                            rotation(trial, qk, out, heads, options)});
    // An unfused path rounds the product before it turns.
    trial.expect("qkv", qkv, {1.5});
    trial.expect("queries and keys", out, {1.5});
}

inline void rotary(Trial& trial, int64_t rows, Heads heads, Options options) {
    const int64_t width = (heads.query + heads.shared) * heads.size;
    const Values x = trial.normal(rows, width);
    const Tensor out = options & in_place ? trial.variable(x) : trial.output(rows, width);
    const Rotary op = rotation(trial, trial.input(x), out, heads, options);
    const RotaryBackward backward{
        op, trial.variable(trial.normal(rows, width)), gradient(trial, 1, heads.size, options & gains),
        gradient(trial, 1, heads.size, options & gains), fp8_output(trial, rows, width, Type::e5m2, options)};
    Rotary forward = op;
    if (options & in_place) forward.x = op.out;
    trial.run(forward);
    trial.run(backward);
    trial.expect("out", op.out);
    trial.expect("dx", backward.dx_fp8 ? backward.dx_fp8 : backward.dx);
    trial.expect("dquery_gain", backward.dquery_gain, fp32_only);
    trial.expect("dkey_gain", backward.dkey_gain, fp32_only);
}

inline void copy_rows(Trial& trial, int64_t count, int64_t width, Type from, Type to, Options options) {
    std::vector<int32_t> places(count);
    for (int64_t i = 0; i < count; ++i) places[i] = int32_t(2 * (count - i) - 1);
    CopyRows op{trial.variable(trial.normal(options & gather ? count + 5 : count, width), from)};
    op.to = options & in_place
                ? op.from
                : trial.variable(trial.normal(options & scatter ? 2 * count : count, width), to);
    if (options & twin) op.to = trial.with_twin(op.to);
    if (is_fp8(to)) op.to = trial.with_scaling(op.to);
    if (options & gather) op.from_rows = trial.integers(trial.indices(count, op.from.rows));
    if (options & scatter) op.to_rows = trial.integers(places);
    if (options & scaled) op.scales = trial.input(trial.normal(1, count), Type::f32);
    trial.run(op);
    trial.expect("to", op.to, fp32_only);  // one product, rounded once, is the same everywhere
}

// Flat ranges are cut wherever a shard or a bucket ends, so these three start `offset` elements in.
inline void zero(Trial& trial, int64_t size, int64_t offset) {
    const Tensor whole = trial.variable(trial.normal(1, offset + size + 1));
    trial.run(Zero{whole.col_range(offset, size)});
    trial.expect("out", whole, fp32_only);
}

inline void sum(Trial& trial, int64_t size, int64_t offset) {
    const Tensor x = trial.input(trial.normal(1, offset + size, 1, 0.5f), Type::f32).col_range(offset, size);
    for (const bool squares : {false, true}) {
        const Tensor total = scalar(trial, 3);
        trial.run(Sum{x, squares, total});
        trial.expect(squares ? "squares" : "sum", total, fp32_only);
    }
}

// Three ranks' tensors, of which some are all zeros. Each `largest` is within `spread` times its peak either
// way.
inline void rescale(Trial& trial, int64_t count, float spread, float squared_norm) {
    constexpr int64_t ranks = 3;
    Values scalings{1, ranks * 2 * count}, peaks{1, count};
    std::vector<int32_t> types(count);
    for (int64_t i = 0; i < count; ++i) {
        const Type type = i % 3 ? Type::e4m3 : Type::e5m2;
        types[i] = int32_t(type);
        peaks(0, i) = i % 7 == 6 ? 0 : std::exp2(3 * trial.uniform());
        for (int64_t at = 2 * i; at < scalings.cols; at += 2 * count) {
            scalings(0, at) = scale_for(peaks(0, i), type);
            scalings(0, at + 1) = peaks(0, i) * std::pow(spread, 2 * trial.uniform() - 1);
        }
    }
    const Rescale op{trial.variable(scalings, Type::f32).reshaped(ranks, 2 * count), trial.integers(types),
                     trial.variable(peaks, Type::f32), scalar(trial, squared_norm), trial.integers({7})};
    trial.run(op);
    trial.expect("scalings", op.scalings, fp32_only);
    trial.expect("peaks", op.peaks, fp32_only);
    trial.expect("misfit", op.misfit, fp32_only);
    trial.expect("1 / squared_norm", Values{1, 1, {1 / trial.read(op.squared_norm)(0, 0)}}, fp32_only);
}

}  // namespace op_bodies
