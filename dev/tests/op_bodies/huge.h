// Tensors so large that their offsets need 64 bits.
#pragma once

#include "dev/tests/op_bodies/attention.h"
#include "dev/tests/op_bodies/loss.h"

namespace op_bodies {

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
        std::ranges::iota(order, 0);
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
