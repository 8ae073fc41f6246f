// The logits and their cross-entropy.
#pragma once

#include "dev/tests/op_bodies/common.h"

namespace op_bodies {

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

}  // namespace op_bodies
