// Matmuls through BLAS, with their epilogues, and the loss head.
#include <cblas.h>

#include "kernels/cpu/workspace.h"

namespace cpu {

void gemm(Factor a, Factor b, Matrix out, float keep, float scale) {
    const auto layout = [](bool transposed) { return transposed ? CblasTrans : CblasNoTrans; };
    const int64_t k = a.transposed ? a.values.rows : a.values.cols;
    if (out.rows == 1 && k > 0) {
        // One row, as in generation: sgemm would spend longer packing b than multiplying by it.
        if (keep == 0) std::fill_n(out.data, out.cols, 0.0f);  // sgemv would keep a NaN
        cblas_sgemv(CblasRowMajor, layout(!b.transposed), b.values.rows, b.values.cols, scale, b.values.data,
                    b.values.stride, a.values.data, a.transposed ? a.values.stride : 1, keep, out.data, 1);
    } else if (out.rows > 0) {
        cblas_sgemm(CblasRowMajor, layout(a.transposed), layout(b.transposed), out.rows, out.cols, k, scale,
                    a.values.data, a.values.stride, b.values.data, b.values.stride, keep, out.data,
                    out.stride);
    }
}

namespace {

// The two factors of a matmul, and the shape of their product.
struct Product {
    Factor a, b;
    int64_t m, n;
};

// out = product + bias + residual. The addends go first, and BLAS adds the product as it stores.
void multiply_and_add(const Product& product, Matrix bias, Matrix residual, Matrix out) {
    if (bias || residual) {
        parallel_rows(out.rows, out.cols, [&](int64_t row) {
#pragma omp simd
            for (int64_t col = 0; col < out.cols; ++col) {
                out[row][col] = (bias ? bias[0][col] : 0) + (residual ? residual[row][col] : 0);
            }
        });
    }
    gemm(product.a, product.b, out, bias || residual ? 1 : 0);
}

void multiply(Workspace& workspace, const Product& product, const epilogue::Store& store, Tensor out) {
    multiply_and_add(product, workspace.read(store.bias), workspace.read(store.residual),
                     workspace.write(out));
}

void multiply(Workspace& workspace, const Product& product, const epilogue::Accumulate& accumulate,
              Tensor out) {
    gemm(product.a, product.b, workspace.update(out), 1);
    if (!accumulate.bias_gradient) return;
    const auto [a, is_transposed] = product.a;
    const Matrix ones = workspace.scratch(1, is_transposed ? a.rows : a.cols);
    std::fill_n(ones.data, ones.cols, 1.0f);
    gemm(ones, {a, !is_transposed}, workspace.update(accumulate.bias_gradient), 1);
}

// Writes the activation of `wide` to out, and replaces `wide` by the slopes.
template <Activation activation>
void activate_rows(Matrix wide, Matrix out) {
    parallel_rows(out.rows, out.cols, [&](int64_t row) {
        float *x = wide[row], *gated = x + out.cols, *values = out[row];
#pragma omp simd
        for (int64_t col = 0; col < out.cols; ++col) {
            const auto [value, slope, gated_slope] =
                activate(activation, x[col], is_gated(activation) ? gated[col] : 0);
            values[col] = value;
            x[col] = slope;
            if (is_gated(activation)) gated[col] = gated_slope;
        }
    });
}

void multiply(Workspace& workspace, const Product& product, const epilogue::Activate& op, Tensor out) {
    const Matrix wide = op.slopes ? workspace.write(op.slopes) : workspace.scratch(product.m, product.n);
    multiply_and_add(product, workspace.read(op.bias), {}, wide);
    switch (op.activation) {
    case Activation::none:
        return activate_rows<Activation::none>(wide, workspace.write(out));
    case Activation::gelu:
        return activate_rows<Activation::gelu>(wide, workspace.write(out));
    case Activation::swiglu:
        return activate_rows<Activation::swiglu>(wide, workspace.write(out));
    }
}

void multiply(Workspace& workspace, const Product& product, const epilogue::TimesSlopes& op, Tensor result) {
    const Matrix values = workspace.scratch(product.m, product.n);
    const Matrix slopes = workspace.read(op.slopes), out = workspace.write(result);
    gemm(product.a, product.b, values);
    parallel_rows(out.rows, out.cols, [&](int64_t row) {
        for (int64_t half = 0; half < out.cols; half += values.cols) {
#pragma omp simd
            for (int64_t col = 0; col < values.cols; ++col) {
                out[row][half + col] = values[row][col] * slopes[row][half + col];
            }
        }
    });
}

}  // namespace

void run(Workspace& workspace, const Matmul& op) {
    const auto* activate = std::get_if<epilogue::Activate>(&op.epilogue);
    const bool halves = activate && is_gated(activate->activation);
    const bool doubles =
        std::holds_alternative<epilogue::TimesSlopes>(op.epilogue) && op.out.cols > op.b.cols();
    require(op.a.cols() == op.b.rows() && op.out.rows == op.a.rows() &&
                op.out.cols * (halves ? 2 : 1) == op.b.cols() * (doubles ? 2 : 1),
            "internal error: a matmul's shapes do not fit");
    const Product product{{workspace.read(op.a.values), op.a.transposed},
                          {workspace.read(op.b.values), op.b.transposed},
                          op.a.rows(),
                          op.b.cols()};
    std::visit([&](const auto& epilogue) { multiply(workspace, product, epilogue, op.out); }, op.epilogue);
}

// dlogits holds e^(logit - the row's maximum), and the row's scale divides by their sum.
void run(Workspace& workspace, const LogitsLoss& op) {
    const Matrix logits = workspace.write(op.dlogits);
    const int32_t* targets = op.targets.as<int32_t>();
    float *losses = op.losses.as<float>(), *row_scales = op.row_scales.as<float>();
    require(std::all_of(targets, targets + logits.rows, [&](int32_t target) { return target < op.vocab; }),
            "internal error: a target lies outside the vocabulary");
    gemm(workspace.read(op.x), transposed(workspace.read(op.weight)), logits);

    parallel_rows(logits.rows, logits.cols, [&](int64_t row) {
        float* values = logits[row];
        const int32_t target = targets[row];
        std::fill(values + (target < 0 ? 0 : op.vocab), values + logits.cols, 0.0f);
        losses[row] = 0;
        if (row_scales) row_scales[row] = 0;
        if (target < 0) return;

        // The target is summed apart, because 1 - p loses its digits when p is nearly 1.
        const float most = max_of(values, op.vocab), margin = values[target] - most;
        values[target] = -INFINITY;
        const double others = exponentiate(values, op.vocab, most), total = others + exponential(margin);
        values[target] = float(-others);
        losses[row] = float(std::log(total) - margin);
        if (row_scales) row_scales[row] = float(op.scale / total);
    });
}

}  // namespace cpu
