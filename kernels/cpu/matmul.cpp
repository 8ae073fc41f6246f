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

// Refuses FP8 in any but the ways that ops.h lists.
void require_supported(const Matmul& op) {
    const Tensor a = op.a.values, b = op.b.values;
    const auto* activate = std::get_if<epilogue::Activate>(&op.epilogue);
    const auto* times = std::get_if<epilogue::TimesSlopes>(&op.epilogue);
    const auto* accumulate = std::get_if<epilogue::Accumulate>(&op.epilogue);
    const Tensor slopes = activate ? activate->slopes : times ? times->slopes : Tensor{};
    if (!is_fp8(a.type) && !is_fp8(b.type) && !is_fp8(op.out.type) && !is_fp8(slopes.type)) return;

    const bool backward = a.type == Type::e5m2 && !op.b.transposed;
    const bool is_forward = a.type == Type::e4m3 && !op.a.transposed && op.b.transposed &&
                            (activate ? op.out.type == Type::e4m3 : !times && !accumulate);
    const bool is_input_gradient =
        backward && !op.a.transposed && b.twin_data && (times ? op.out.type == Type::e5m2 : !activate);
    const bool is_weight_gradient = backward && op.a.transposed && accumulate &&
                                    (b.twin_data || (a.twin_data && !accumulate->bias_gradient));
    require(b.type == Type::e4m3 && (!slopes || slopes.type == Type::e4m3) &&
                (is_forward || is_input_gradient || is_weight_gradient),
            "internal error: no FP8 matmul takes these operands");
    for (const Tensor& tensor : {a, b, slopes}) require_aligned(tensor);
    require_no_twins(op.out, slopes);
}

// Through its twin, where a GPU would read that.
Factor read_factor(Workspace& workspace, Operand operand, bool by_twin) {
    const Tensor values = by_twin ? operand.values.twin() : operand.values;
    return {workspace.read(values, values.type), operand.transposed != by_twin};
}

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
    const Matrix wide =
        op.slopes ? workspace.write(op.slopes, Type::e4m3) : workspace.scratch(product.m, product.n);
    multiply_and_add(product, workspace.read(op.bias), {}, wide);
    const Matrix values = workspace.write(out, Type::e4m3);
    switch (op.activation) {
    case Activation::none:
        return activate_rows<Activation::none>(wide, values);
    case Activation::gelu:
        return activate_rows<Activation::gelu>(wide, values);
    case Activation::swiglu:
        return activate_rows<Activation::swiglu>(wide, values);
    }
}

void multiply(Workspace& workspace, const Product& product, const epilogue::TimesSlopes& op, Tensor result) {
    const Matrix values = workspace.scratch(product.m, product.n);
    const Matrix slopes = workspace.read(op.slopes, Type::e4m3), out = workspace.write(result, Type::e5m2);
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
    require_supported(op);
    const bool b_by_twin = !op.b.transposed && op.b.values.twin_data;
    const bool a_by_twin = op.a.transposed && op.a.values.twin_data && !b_by_twin;
    const Product product{read_factor(workspace, op.a, a_by_twin), read_factor(workspace, op.b, b_by_twin),
                          op.a.rows(), op.b.cols()};
    std::visit([&](const auto& epilogue) { multiply(workspace, product, epilogue, op.out); }, op.epilogue);
}

// dlogits holds e^(logit - the row's maximum), and the row's scale divides by their sum. FP8 then stretches
// it.
void run(Workspace& workspace, const LogitsLoss& op) {
    const bool fp8 = op.x.type == Type::e4m3;
    require(fp8 == (op.weight.type == Type::e4m3) && fp8 == (op.dlogits.type == Type::e5m2) &&
                (!fp8 || (op.row_scales && !op.dlogits.scaling)),
            "internal error: no FP8 loss head takes these operands");
    require_aligned(op.x), require_aligned(op.weight), require_no_twins(op.dlogits);
    const Matrix logits = workspace.write(op.dlogits, Type::e5m2);
    const int32_t* targets = op.targets.as<int32_t>();
    float *losses = op.losses.as<float>(), *row_scales = op.row_scales.as<float>();
    require(std::all_of(targets, targets + logits.rows, [&](int32_t target) { return target < op.vocab; }),
            "internal error: a target lies outside the vocabulary");
    gemm(workspace.read(op.x, Type::e4m3), transposed(workspace.read(op.weight, Type::e4m3)), logits);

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
        if (row_scales) row_scales[row] = float(op.scale / total * (fp8 ? others / fp8_target_gradient : 1));
        if (!fp8) return;
        const double stretch = others > 0 ? fp8_target_gradient / others : 0;
        for (int64_t col = 0; col < op.vocab; ++col) values[col] = float(values[col] * stretch);
        values[target] = -fp8_target_gradient;
    });
}

}  // namespace cpu
