// What the rows of the op table call. Each body makes inputs, runs its ops and says what to compare.
#pragma once

#include <algorithm>
#include <numeric>

#include "dev/tests/op_trial.h"
#include "kernels/rescale.h"

namespace op_bodies {

// What a case may switch on. Each body reads the ones that concern its op.
enum Option : unsigned {
    bias = 1 << 0,
    residual = 1 << 1,
    in_place = 1 << 2,
    fp32_out = 1 << 3,
    slopes = 1 << 4,
    gated = 1 << 5,
    masked = 1 << 6,
    no_gradient = 1 << 7,
    documents = 1 << 8,
    sharp = 1 << 9,
    positions = 1 << 10,
    skewed = 1 << 11,
    rms = 1 << 12,
    gains = 1 << 13,
    gather = 1 << 14,
    scatter = 1 << 15,
    scaled = 1 << 16,
    fp8 = 1 << 17,
    twin = 1 << 18,
    only_dv = 1 << 19,
};
using Options = unsigned;

// An output that is of type `narrow` if the options say FP8, and else in the compute type.
inline Tensor output(Trial& trial, int64_t rows, int64_t cols, Type narrow, Options options) {
    const Tensor out = trial.output(rows, cols, options & fp8 ? narrow : trial.type);
    return options & twin ? trial.with_twin(out) : out;
}

// An output that only FP8 has.
inline Tensor fp8_output(Trial& trial, int64_t rows, int64_t cols, Type narrow, Options options) {
    return options & fp8 ? output(trial, rows, cols, narrow, options) : Tensor{};
}

inline Tensor gradient(Trial& trial, int64_t rows, int64_t cols, bool wanted = true) {
    return wanted ? trial.variable(trial.normal(rows, cols), Type::f32) : Tensor{};
}

inline Tensor vector_if(Trial& trial, bool wanted, int64_t size, float mean = 0) {
    return wanted ? trial.input(trial.normal(1, size, 0.5f, mean)) : Tensor{};
}

inline Tensor scalar(Trial& trial, float value) { return trial.variable({1, 1, {value}}, Type::f32); }

// Layouts are named as in BLAS: "nt" is a as it lies, times b transposed. In FP8, a is a gradient unless the
// layout is "nt".
struct Product {
    int64_t m, n, k;
    std::string layout;
    Options a = 0, b = a;  // `fp8`, and `twin`

    // Tensor cores sum FP8 products in about 14 bits, even if for only a short run of the depth at a time.
    Tolerance in_fp32() const { return {!(a & fp8) ? 0 : layout == "nt" ? 0.5 : 0.25}; }

    // The product's elements have a deviation of 1.
    Matmul op(Trial& trial, Tensor out, decltype(Matmul::epilogue) epilogue) const {
        const auto operand = [&](char letter, int64_t rows, int64_t cols, float deviation, Type narrow,
                                 Options options) {
            if (letter == 't') std::swap(rows, cols);
            const Tensor values =
                trial.input(trial.normal(rows, cols, deviation), options & fp8 ? narrow : trial.type);
            return Operand(options & twin ? trial.with_twin(values) : values, letter == 't');
        };
        return {operand(layout[0], m, k, 1, layout == "nt" ? Type::e4m3 : Type::e5m2, a),
                operand(layout[1], k, n, 1 / std::sqrt(float(k)), Type::e4m3, b), out, epilogue};
    }
};

inline void store(Trial& trial, const Product& p, Options options) {
    const Type type = options & fp32_out ? Type::f32 : trial.type;
    const Tensor out =
        options & in_place ? trial.variable(trial.normal(p.m, p.n), type) : trial.output(p.m, p.n, type);
    epilogue::Store store{vector_if(trial, options & bias, p.n)};
    if (options & residual)
        store.residual = options & in_place ? out : trial.input(trial.normal(p.m, p.n), type);
    trial.run(p.op(trial, out, store));
    trial.expect("out", out, options & fp32_out ? p.in_fp32() : Tolerance{});
}

inline void accumulate(Trial& trial, const Product& p, Options options) {
    const Tensor out = gradient(trial, p.m, p.n), dbias = gradient(trial, 1, p.m, options & bias);
    trial.run(p.op(trial, out, epilogue::Accumulate{dbias}));
    trial.expect("out", out, p.in_fp32());
    trial.expect("bias_gradient", dbias, p.in_fp32());
}

inline void activate(Trial& trial, const Product& p, Activation activation, Options options) {
    const Tensor out = output(trial, p.m, is_gated(activation) ? p.n / 2 : p.n, Type::e4m3, p.a);
    const epilogue::Activate epilogue{activation, vector_if(trial, options & bias, p.n),
                                      options & slopes ? output(trial, p.m, p.n, Type::e4m3, p.a) : Tensor{}};
    trial.run(p.op(trial, out, epilogue));
    // An unfused path rounds the product before the activation, which has two inputs if it is gated.
    trial.expect("out", out, {is_gated(activation) ? 1.5 : 1});
    trial.expect("slopes", epilogue.slopes, {is_gated(activation) ? 1.5 : 1});
}

inline void times_slopes(Trial& trial, const Product& p, Options options) {
    const Values values = trial.normal(p.m, options & gated ? 2 * p.n : p.n);
    const Type type = p.a & fp8 ? Type::e4m3 : trial.type;
    const Tensor slopes = options & in_place ? trial.variable(values, type) : trial.input(values, type);
    Tensor out = options & in_place ? slopes : output(trial, values.rows, values.cols, Type::e5m2, p.a);
    if (out.type == Type::e4m3)
        out = trial.with_scaling({out.data, Type::e5m2, out.rows, out.cols, out.stride});
    trial.run(p.op(trial, out, epilogue::TimesSlopes{slopes}));
    trial.expect("out", out);
}

// Expects the last `count` rows. A target's gradient would drown the others, so it is compared apart.
inline void expect_loss(Trial& trial, const LogitsLoss& op, int64_t count) {
    const int64_t first = op.x.rows - count;
    trial.expect("losses", op.losses.col_range(first, count), {.roundings = 0.5, .floor = 0.01});
    if (!op.row_scales) return;
    const Values scales = trial.read(op.row_scales.col_range(first, count));
    const Values targets = trial.read(op.targets.col_range(first, count));
    Values others = trial.read(op.dlogits.row_range(first, count)), at_targets{count, 1}, stored{count, 1};
    for (int64_t row = 0; row < count; ++row) {
        if (targets(0, row) >= 0) stored(row, 0) = others(row, int64_t(targets(0, row)));
        for (int64_t col = 0; col < others.cols; ++col) others(row, col) *= scales(0, row);
        if (targets(0, row) >= 0) std::swap(at_targets(row, 0), others(row, int64_t(targets(0, row))));
    }
    trial.expect("gradient at the targets", at_targets, {2});
    if (!is_fp8(op.dlogits.type)) return trial.expect("gradient elsewhere", others, {2});
    trial.expect("entries at the targets", stored, fp32_only);
    // Hopper first rounds to E4M3, which on average moves a number as much as six BF16 roundings can.
    trial.expect("gradient elsewhere", others, {.roundings = 6, .rounded_to = Type::e5m2});
}

inline void run_loss(Trial& trial, const Values& x, const Values& weight, const std::vector<int32_t>& targets,
                     int64_t vocab, Options options) {
    const Type type = options & fp8 ? Type::e4m3 : trial.type;
    Tensor dlogits = output(trial, x.rows, weight.rows, Type::e5m2, options);
    dlogits.scaling = nullptr;
    const LogitsLoss op{trial.input(x, type),
                        trial.input(weight, type),
                        trial.integers(targets),
                        vocab,
                        0.37f,
                        trial.output(1, x.rows, Type::f32),
                        dlogits,
                        options & no_gradient ? Tensor{} : trial.output(1, x.rows, Type::f32)};
    trial.run(op);
    expect_loss(trial, op, x.rows);
}

inline void loss(Trial& trial, int64_t rows, int64_t width, int64_t vocab, Options options) {
    std::vector<int32_t> targets = trial.indices(rows, vocab);
    targets.back() = 0;
    targets.front() = int32_t(vocab - 1);
    for (int64_t row = 0; options & masked && row < rows; ++row) {
        if (row % 3 == 0 || row / 128 == 1) targets[row] = -1;
    }
    const Values x = trial.normal(rows, width);
    run_loss(trial, x, trial.normal(round_up(vocab, 128), width, 1 / std::sqrt(float(width))), targets, vocab,
             options);
}

// Row r of x picks column r of the weight, so the logits are exactly these: `background` plus noise, one
// `peak`, and `at_target`.
inline void extreme_loss(Trial& trial, float background, float peak, float at_target, Options options = 0) {
    constexpr int64_t rows = 64, vocab = 1000;
    Values x{rows, rows}, weight = trial.normal(round_up(vocab, 128), rows, 1, background);
    const std::vector<int32_t> targets = trial.indices(rows, vocab);
    for (int64_t row = 0; row < rows; ++row) {
        x(row, row) = 1;
        weight((targets[row] + 1 + 15 * row) % vocab, row) = peak;
        weight(targets[row], row) = at_target;
    }
    run_loss(trial, x, weight, targets, vocab, options);
}

struct Heads {
    int64_t query, shared, size;
};

// Each token's [begin, end), for documents of one token and of lengths on and off every tile grid.
inline Tensor document_bounds(Trial& trial, int64_t sequences, int64_t length) {
    const std::vector<int64_t> lengths{1, 37, 1, 1, 88, 128, 3, 300, 64, 129, 15};
    std::vector<int32_t> bounds;
    for (int64_t sequence = 0, next = 0; sequence < sequences; ++sequence) {
        for (int64_t begin = 0, end = 0; begin < length; begin = end) {
            end = std::min(length, begin + lengths[next++ % lengths.size()]);
            for (int64_t token = begin; token < end; ++token)
                bounds.insert(bounds.end(), {int(begin), int(end)});
        }
    }
    return trial.integers(bounds).reshaped(sequences * length, 2);
}

// Runs forward and backward, and expects the last `count` rows. q, k and v lie side by side, as in the model.
inline void run_attention(Trial& trial, Tensor qkv, Tensor dout, Tensor out, Tensor dqkv, int64_t length,
                          Heads heads, Options options, int64_t count) {
    const int64_t sequences = qkv.rows / length, wide = heads.query * heads.size,
                  narrow = heads.shared * heads.size;
    const auto part = [&](Tensor all, int i) {
        return all.col_range(i ? wide + (i - 1) * narrow : 0, i ? narrow : wide);
    };
    const auto statistics = [&, shape = attention_statistics(sequences, heads.query, length)] {
        return trial.output(1, shape.rows * shape.cols, Type::f32).reshaped(shape.rows, shape.cols);
    };
    const Attention forward{part(qkv, 0),
                            part(qkv, 1),
                            part(qkv, 2),
                            length,
                            heads.size,
                            options & documents ? document_bounds(trial, sequences, length) : Tensor{},
                            out,
                            statistics(),
                            fp8_output(trial, out.rows, out.cols, Type::e4m3, options)};
    const Tensor narrowed = fp8_output(trial, dqkv.rows, dqkv.cols, Type::e5m2, options);
    const auto dpart = [&](int i) {
        return part(narrowed && (i == 2 || !(options & only_dv)) ? narrowed : dqkv, i);
    };
    trial.run(forward);
    trial.run(AttentionBackward{forward, dout, dpart(0), dpart(1), dpart(2), statistics()});

    // The gradient of a score is a difference from dout . out, and out is rounded. When one key takes nearly
    // all the weight, the difference is several times smaller than its terms. With one key it is zero.
    const Tolerance through_scores{.roundings = options & sharp ? 6.0 : 2.0, .floor = 0.05};
    const auto last = [&](Tensor all) { return all.row_range(qkv.rows - count, count); };
    trial.expect("out", last(out));
    trial.expect("out_fp8", last(forward.out_fp8));
    trial.expect("dq", last(dpart(0)), through_scores);
    trial.expect("dk", last(dpart(1)), through_scores);
    trial.expect("dv", last(dpart(2)));
}

// `sharp` gives scores a deviation of 36, so that their exponentials overflow unless the maximum is taken
// off.
inline void attention(Trial& trial, int64_t sequences, int64_t length, Heads heads, Options options) {
    const int64_t rows = sequences * length, wide = heads.query * heads.size;
    const Tensor qkv =
        trial.input(trial.normal(rows, wide + 2 * heads.shared * heads.size, options & sharp ? 6 : 1));
    const Tensor dout = trial.input(trial.normal(rows, wide));
    run_attention(trial, qkv, dout, trial.output(rows, wide), trial.output(rows, qkv.cols), length, heads,
                  options, rows);
}

// The cache holds NaN beyond the last position.
inline void cached_attention(Trial& trial, int64_t rows, int64_t first_position, Heads heads) {
    const int64_t filled = first_position + rows, narrow = heads.shared * heads.size;
    Values values = trial.normal(filled + 9, 2 * narrow);
    std::fill(&values(filled, 0), values.data.data() + values.data.size(), NAN);
    std::vector<int32_t> places(rows);
    std::iota(places.begin(), places.end(), first_position);
    const Tensor cache = trial.input(values),
                 q = trial.input(trial.normal(rows, heads.query * heads.size, 2));
    const Tensor out = trial.output(rows, q.cols);
    trial.run(CachedAttention{q, cache.col_range(0, narrow), cache.col_range(narrow, narrow),
                              trial.integers(places), heads.size, out});
    trial.expect("out", out);
}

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

// Two steps, with a rate, a decay and an epsilon that are large enough to matter.
inline void adamw(Trial& trial, int64_t size, int64_t offset, int32_t updates, float squared_norm, float clip,
                  bool has_weights = true) {
    const int64_t whole = offset + size;
    const auto state = [&](float deviation, float mean) {
        return trial.variable(trial.normal(1, whole, deviation, mean), Type::f32).col_range(offset, size);
    };
    AdamW op{{0.1f, 0.9f, 0.95f, 0.01f, 0.2f},
             updates,
             scalar(trial, squared_norm),
             clip,
             state(1, 0),
             state(1, 0),
             state(0.3f, 0),
             state(0.1f, 0.3f),
             has_weights ? trial.variable(trial.normal(1, whole)).col_range(offset, size) : Tensor{}};
    for (int step = 0; step < 2; ++step, ++op.updates) trial.run(op);
    trial.expect("master", op.master, fp32_only);
    trial.expect("mean", op.mean, fp32_only);
    trial.expect("variance", op.variance, fp32_only);
    trial.expect("weights", op.weights);
}

inline Tensor contiguous(Trial& trial, int64_t rows, int64_t cols, float deviation, Type type) {
    return trial.variable(trial.normal(1, rows * cols, deviation), type).reshaped(rows, cols);
}

// The two passes round Muon's matmuls. The first matrix has neither gradient nor mean.
inline void momentum_and_descent(Trial& trial, int64_t count, int64_t rows, int64_t cols,
                                 float squared_norm) {
    std::vector<MuonMatrix> matrices;
    for (int64_t i = 0; i < count; ++i) {
        const auto state = [&](float deviation) {
            return contiguous(trial, rows, cols, deviation, Type::f32);
        };
        matrices.push_back({state(float(i)), state(1), state(0.1f * float(i)),
                            contiguous(trial, rows, cols, 1, trial.type), 1 + float(i % 3)});
    }
    const auto stack = [&] { return contiguous(trial, count * rows, cols, 1, trial.type); };
    const Momentum momentum{matrices, 0.9f, scalar(trial, squared_norm), 1, stack()};
    trial.run(momentum);
    trial.run(Descend{matrices, stack(), 0.25f, 0.9f, momentum.squared_norm});
    if (std::isfinite(squared_norm)) trial.expect("directions", momentum.directions, {2});
    for (const MuonMatrix& matrix : matrices) {
        trial.expect("mean", matrix.mean, fp32_only);
        trial.expect("master", matrix.master, fp32_only);
        trial.expect("weights", matrix.weights);
    }
}

// `residual` gives it an addend and a diagonal.
inline void stacked_matmul(Trial& trial, int64_t count, int64_t m, int64_t n, int64_t k,
                           std::string_view layout, Options options) {
    const auto stack = [&](int64_t rows, int64_t cols, bool transposed = false) {
        if (transposed) std::swap(rows, cols);
        return Operand(contiguous(trial, count * rows, cols, 0.5f, trial.type), transposed);
    };
    StackedMatmul op{count, stack(m, k, layout[0] == 't'), stack(k, n, layout[1] == 't'), stack(m, n).values,
                     0.5f};
    if (options & residual) op.addend = stack(m, n).values, op.addend_scale = -2, op.diagonal = 3;
    trial.run(op);
    trial.expect("out", op.out);
}

// Offsets beyond 32 bits. On the GPU a few rows are repeated until a tensor has over 2^31 elements, and so
// over 2^32 bytes. Its last rows must come out as the few rows alone do on the CPU.
struct Huge {
    static constexpr int64_t period = 61;
    Trial& trial;
    int64_t rows;

    Huge(Trial& trial, int64_t widest)
        : trial(trial),
          rows(trial.on_gpu() ? round_up((int64_t(1) << 31) / widest + 2 * period, period) : period) {}

    Tensor repeated(const std::vector<int32_t>& values) const {
        std::vector<int32_t> all(rows);
        for (int64_t row = 0; row < rows; ++row) all[row] = values[row % period];
        return trial.integers(all);
    }

    Tensor input(int64_t width) const {
        std::vector<int32_t> order(period);
        std::iota(order.begin(), order.end(), 0);
        const Tensor all = trial.unguarded(rows, width);
        trial.run(CopyRows{trial.input(trial.normal(period, width)), all, repeated(order)});
        return all;
    }

    Tensor output(int64_t width) const { return trial.unguarded(rows, width); }
    void expect(const std::string& name, Tensor all) const {
        trial.expect(name, all.row_range(rows - period, period));
    }
};

inline void huge_loss(Trial& trial) {
    const int64_t vocab = 50257, padded = round_up(vocab, 128), width = 64;
    const Huge huge(trial, padded);
    const LogitsLoss op{huge.input(width),
                        trial.input(trial.normal(padded, width, 0.125f)),
                        huge.repeated(trial.indices(Huge::period, vocab)),
                        vocab,
                        1,
                        trial.output(1, huge.rows, Type::f32),
                        huge.output(padded),
                        trial.output(1, huge.rows, Type::f32)};
    trial.run(op);
    expect_loss(trial, op, Huge::period);
}

inline void huge_mlp(Trial& trial) {
    const int64_t width = 4096, narrow = 64;
    const Huge huge(trial, width);
    const Tensor x = huge.input(width), wide = huge.output(width), out = huge.output(narrow);
    const Tensor weight = trial.input(trial.normal(narrow, width, 1.0f / 64));
    trial.run(Norm{NormKind::layer, 1e-5f, x, vector_if(trial, true, width, 1), {}, wide});
    huge.expect("norm", wide);
    trial.run(Matmul{x, transposed(weight), out, epilogue::Store{}});
    huge.expect("down", out);
    const Operand up = transposed(trial.input(trial.normal(width, narrow, 0.125f)));
    trial.run(Matmul{huge.input(narrow), up, wide, epilogue::Activate{Activation::gelu}});
    huge.expect("up", wide);
}

// The heads are a window in very long rows, which makes offsets huge for little work.
inline void huge_attention(Trial& trial) {
    const int64_t stride = 1 << 16;
    const Huge huge(trial, stride);
    const Tensor all = huge.input(stride);
    run_attention(trial, all.col_range(0, 384), all.col_range(384, 128), all.col_range(512, 128),
                  all.col_range(640, 384), Huge::period, {2, 2, 64}, 0, Huge::period);
}

}  // namespace op_bodies
