// The three ops of Muon's update. gpt/train/muon.cpp puts them together.
#include "kernels/cpu/workspace.h"

namespace cpu {
namespace {

Matrix nth(Matrix stack, int64_t index, int64_t count) {
    return stack.row_range(index * (stack.rows / count), stack.rows / count);
}

}  // namespace

void run(Workspace& workspace, const Momentum& op) {
    const float norm = std::sqrt(*op.squared_norm.as<float>());
    if (!std::isfinite(norm)) return;
    const float scale = clip_scale(norm, op.clip);
    const Matrix directions = workspace.write(op.directions);
    for (int64_t index = 0; index < std::ssize(op.matrices); ++index) {
        const Matrix gradients = workspace.read(op.matrices[index].gradients);
        const Matrix means = workspace.update(op.matrices[index].mean);
        const Matrix out = nth(directions, index, std::ssize(op.matrices));
        const Matrix squares = workspace.scratch(1, out.rows);
        parallel_rows(out.rows, out.cols, [&](int64_t row) {
            for (int64_t col = 0; col < out.cols; ++col)
                out[row][col] = nesterov_update(op.momentum, scale * gradients[row][col], means[row][col]);
            squares[0][row] = dot(out[row], out[row], out.cols);
        });
        const float factor = inverse_length(sum_of(out.rows, [&](int64_t row) { return squares[0][row]; }));
        parallel_rows(out.rows, out.cols, [&](int64_t row) {
            for (int64_t col = 0; col < out.cols; ++col) out[row][col] *= factor;
        });
    }
}

void run(Workspace& workspace, const StackedMatmul& op) {
    const Matrix a = workspace.read(op.a.values), b = workspace.read(op.b.values);
    const Matrix addend = workspace.read(op.addend), out = workspace.write(op.out);
    if (addend) std::copy_n(addend.data, op.out.size(), out.data);
    for (int64_t index = 0; index < op.count; ++index)
        gemm({nth(a, index, op.count), op.a.transposed}, {nth(b, index, op.count), op.b.transposed},
             nth(out, index, op.count), addend ? op.addend_scale : 0, op.scale);
    if (op.diagonal != 0)
        for (int64_t row = 0; row < out.rows; ++row) out[row][row % out.cols] += op.diagonal;
}

void run(Workspace& workspace, const Descend& op) {
    if (!std::isfinite(*op.squared_norm.as<float>())) return;
    const Matrix directions = workspace.read(op.directions);
    for (int64_t index = 0; index < std::ssize(op.matrices); ++index) {
        const Matrix direction = nth(directions, index, std::ssize(op.matrices));
        const Matrix master = workspace.update(op.matrices[index].master);
        const Matrix weights = workspace.write(op.matrices[index].weights);
        const float rate = op.rate * op.matrices[index].rate;
        parallel_rows(master.rows, master.cols, [&](int64_t row) {
            for (int64_t col = 0; col < master.cols; ++col)
                weights[row][col] = master[row][col] =
                    op.kept * master[row][col] - rate * direction[row][col];
        });
    }
}

}  // namespace cpu
