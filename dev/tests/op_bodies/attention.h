// Attention, in training and in generation.
#pragma once

#include "dev/tests/op_bodies/matmul.h"

namespace op_bodies {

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
    const AttentionBackward backward{forward, dout, dpart(0), dpart(1), dpart(2), statistics()};
    if (options & projected) {
        const Product p{dout.rows, wide, 176, "nn", options & fp8, options & fp8 ? fp8 | twin : 0};
        trial.run(ProjectedAttentionBackward{p.op(trial, dout, epilogue::Store{}), backward});
        trial.expect("dout", dout);
    } else {
        trial.run(backward);
    }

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
    const Tensor dout =
        options & projected ? trial.output(rows, wide) : trial.input(trial.normal(rows, wide));
    run_attention(trial, qkv, dout, trial.output(rows, wide), trial.output(rows, qkv.cols), length, heads,
                  options, rows);
}

// The cache holds NaN beyond the last position.
inline void cached_attention(Trial& trial, int64_t rows, int64_t first_position, Heads heads) {
    const int64_t filled = first_position + rows, narrow = heads.shared * heads.size;
    Values values = trial.normal(filled + 9, 2 * narrow);
    std::fill(&values(filled, 0), values.data.data() + values.data.size(), NAN);
    std::vector<int32_t> places(rows);
    std::ranges::iota(places, first_position);
    const Tensor cache = trial.input(values),
                 q = trial.input(trial.normal(rows, heads.query * heads.size, 2));
    const Tensor out = trial.output(rows, q.cols);
    trial.run(CachedAttention{q, cache.col_range(0, narrow), cache.col_range(narrow, narrow),
                              trial.integers(places), heads.size, out});
    trial.expect("out", out);
}

}  // namespace op_bodies
