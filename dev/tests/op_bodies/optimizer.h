// AdamW, and Muon's three ops.
#pragma once

#include "dev/tests/op_bodies/common.h"

namespace op_bodies {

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

}  // namespace op_bodies
